"""Pytrees in a folder. It knows nothing of runs."""
