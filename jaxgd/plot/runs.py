"""Figures of runs and sweeps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def _axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def pair() -> Any:
    """Two new axes, side by side."""
    import matplotlib.pyplot as plt

    return plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")[1]


def _scale(values: np.ndarray) -> str:
    """Logarithmic for values that are not negative and span a decade."""
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    return "log" if positive.size and values.min() >= 0 and positive.max() > 10 * positive.min() else "linear"


def _legend(ax: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """A legend whose labels stay text, whatever `$` or `_` they hold."""
    named = [(handle, label) for handle, label in zip(handles, labels, strict=True) if label]
    if 0 < len(named) <= 13:
        for text in ax.legend(*zip(*named, strict=True), fontsize="small").get_texts():
            text.set_parse_math(False)


def _band(ax: Any, x: Any, values: np.ndarray, **style: Any) -> Any:
    """The mean over the first axis, in a band from the least to the greatest. Returns the line."""
    values = np.ma.masked_invalid(np.asarray(values, float))
    (line,) = ax.plot(x, values.mean(0), **style)
    if len(values) > 1:
        ax.fill_between(x, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def check_column(history: Mapping[str, Any], name: str) -> None:
    if name not in history or np.shape(history[name]) != np.shape(history["step"]):
        numbers = [key for key, column in history.items() if np.shape(column) == np.shape(history["step"])]
        raise ValueError(f"name must be a column of single numbers in the history, one of {numbers}; got {name!r}")


def history(history: Mapping[str, Any], name: str = "value", ax: Any = None) -> Any:
    """One column of a history against the step. Leading axes, from `vmap`, give a curve each."""
    check_column(history, name)
    *lanes, rows = np.shape(history["step"])
    shape = int(np.prod(lanes)), 1, rows
    steps, values = (np.reshape(history[key], shape) for key in ("step", name))
    ax = curves(steps, values, [""] * len(steps), ax)
    ax.set_ylabel(name, parse_math=False)
    return ax


def batches(rows: Mapping[str, Any], steps: Any, values: Any, ax: Any = None) -> Any:
    """The values of the training batches at `steps` as a curve, and those of a history as dots."""
    ax = _axes(ax)
    values = np.asarray(values)
    reached = ~np.isnan(values)
    (curve,) = ax.plot(np.asarray(steps)[reached], values[reached], linewidth=1, alpha=0.6)
    (dots,) = ax.plot(rows["step"], rows["value"], "o", color=curve.get_color())
    ax.set(xlabel="step", ylabel="value", yscale=_scale(np.concatenate([values, rows["value"]])))
    _legend(ax, [curve, dots], ["training batches", "history"])
    return ax


def curves(steps: Any, values: Any, labels: Sequence[str], ax: Any = None) -> Any:
    """A curve for each label, with a band over the seeds. Each has arrays (seed, row); step -1 marks no row."""
    ax = _axes(ax)
    lines = []
    for step, value in zip(steps, values, strict=True):
        step = np.asarray(step)
        reached = step.max(0) >= 0
        marker = "." if reached.sum() < 20 else None  # or a straight line would pass for a measured curve
        lines.append(_band(ax, step.max(0)[reached], np.where(step >= 0, value, np.nan)[:, reached], marker=marker))
    ax.set(xlabel="step", yscale=_scale(np.concatenate([[], *(np.ravel(value) for value in values)])))
    _legend(ax, lines, labels)
    return ax


def scores(
    x: Sequence[Any], scores: Any, labels: Sequence[str], ax: Any = None, pruned: Any = False, joined: bool = True
) -> Any:
    """Scores (label, x, seed) against x. A setting with an infinite score is a cross at the top, outside the scale.

    One that is `pruned` (label, x) was scored early, so it is a ring that the line does not join. Settings that differ
    in more than x, as those of a random search do, are not `joined` at all.
    """
    ax = _axes(ax)
    scores = np.asarray(scores, float)
    labels = list(labels)
    lines = []
    named = isinstance(x[0], str)
    places = np.arange(len(x)) if named else np.asarray(x, float)
    order = np.argsort(places)
    for i, score in enumerate(scores[:, order]):
        diverged = ~np.isfinite(score).all(-1)
        early = np.broadcast_to(pruned, scores.shape[:2])[i, order] & ~diverged
        finished = np.where(diverged | early, np.nan, score.T)
        if joined:
            lines.append(_band(ax, places[order], finished, marker="o", markersize=3))
        else:
            lines += ax.plot(places[order], finished.mean(0), "o")
        top = np.full(diverged.sum(), 0.98 - 0.025 * (i % 8))
        ax.plot(places[order][diverged], top, "x", color=lines[-1].get_color(), transform=ax.get_xaxis_transform())
        ax.plot(places[order][early], score[early].mean(-1), "o", color=lines[-1].get_color(), fillstyle="none")
    if np.any(pruned):
        lines += ax.plot([], [], "o", color="gray", fillstyle="none")
        labels.append("pruned")
    if not np.isfinite(scores).all():
        lines += ax.plot([], [], "x", color="gray")
        labels.append("diverged")
    if named:
        ax.set_xticks(places, x, parse_math=False)
    elif places.min() > 0:
        ax.set_xscale(_scale(places))
    ax.set(ylabel="score", yscale=_scale(scores))
    _legend(ax, lines, labels)
    return ax
