"""Figures from arrays. Each takes and returns matplotlib axes; matplotlib is imported on first use."""

from jaxgd.plot.runs import curves, history, pair, scores
from jaxgd.plot.theory import bound, paths, stability_map

__all__ = ["bound", "curves", "history", "pair", "paths", "scores", "stability_map"]
