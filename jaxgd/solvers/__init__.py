"""The methods that the loop drives: any optax optimizer, the default one, and those of linear models."""
