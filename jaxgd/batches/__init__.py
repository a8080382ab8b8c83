"""Where batches come from: arrays, functions of a key, and iterators."""
