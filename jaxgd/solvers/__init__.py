"""Private (init, step, report) triples: the adapter for optax, and methods that use a problem's structure."""
