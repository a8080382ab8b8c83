"""Figures that set runs beside the theory. Each draws on `ax`, or on new axes, and returns them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgd.plot.runs import _axes, _legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _name_lines(ax: "Axes") -> None:
    """A legend of every line that was given a label, by this call or an earlier one."""
    lines = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    _legend(ax, lines, [str(line.get_label()) for line in lines])


def bound(
    steps: ArrayLike,
    gaps: ArrayLike,
    bound: ArrayLike | Callable[[np.ndarray], ArrayLike],
    *,
    label: str = "run",
    ax: "Axes | None" = None,
) -> "Axes":
    """A run's gap, solid, under its bound, dashed, on a log scale. Call it again with `ax` to add another run.

    Args:
        steps: `history["step"]`. Rows with step -1 are left out.
        gaps: `history["value"]` minus the minimum. A gap that has reached 0 is left out.
        bound: a guarantee's `bound`, or its values at `steps`. One that holds only now and then is drawn as marks.

    >>> bound([1, 2, 3], [0.5, 0.1, 0.05], lambda t: 1 / t).get_yscale()
    'log'
    """
    steps, gaps = np.asarray(steps), np.asarray(gaps, float)
    if steps.ndim != 1 or gaps.shape != steps.shape:
        raise ValueError(f"steps and gaps must be lists of one length; got shapes {steps.shape} and {gaps.shape}")
    limits = np.asarray(bound(steps) if callable(bound) else bound, float)
    if limits.shape != steps.shape:
        raise ValueError(f"bound must give one value for each of {len(steps)} steps; got shape {limits.shape}")
    steps, gaps, limits = (values[steps >= 0] for values in (steps, gaps, limits))
    ax, claimed = _axes(ax), np.isfinite(limits)
    (line,) = ax.plot(steps, np.where(gaps > 0, gaps, np.nan), label=label)
    style = "--" if claimed[1:].all() else "v"
    ax.plot(steps[claimed], limits[claimed], style, color=line.get_color(), label=f"{label}: bound")
    ax.set(xlabel="step", ylabel="gap", yscale="log")
    _name_lines(ax)
    return ax


def paths(
    f: Callable[[jax.Array], jax.Array],
    paths: ArrayLike | Mapping[str, ArrayLike],
    *,
    levels: int = 12,
    ax: "Axes | None" = None,
) -> "Axes":
    """Paths in the plane, over the contour lines of f.

    Args:
        f: a JAX function of a point of shape (2,).
        paths: an array of shape (points, 2), such as `record=lambda x: {"x": x}` gives, or a dict of them by label.
        levels: the number of contour lines.

    >>> len(paths(lambda x: x @ x, {"gd": [[1, 1], [0.5, 0.5]]}).get_lines())
    1
    """
    labelled: Mapping[Any, ArrayLike] = paths if isinstance(paths, Mapping) else {None: paths}
    arrays = {label: np.asarray(path, float) for label, path in labelled.items()}
    if not arrays or any(path.ndim != 2 or path.shape[1] != 2 for path in arrays.values()):
        raise ValueError(f"paths must each have shape (points, 2); got {[path.shape for path in arrays.values()]}")
    points = np.concatenate(list(arrays.values()))
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise ValueError("paths must hold a finite point; got none")
    margin = 0.15 * (np.ptp(points, axis=0).max() or 1)
    x, y = np.meshgrid(*np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, 150).T)
    heights = np.ma.masked_invalid(jax.jit(jax.vmap(f))(np.stack([x.ravel(), y.ravel()], axis=1))).reshape(x.shape)
    rises = np.unique(heights.min() + heights.ptp() * np.linspace(0, 1, levels + 2)[1:-1] ** 2)  # even, on a quadratic

    ax = _axes(ax)
    ax.contour(x, y, heights, rises, colors="0.75", linewidths=0.8, linestyles="solid")
    for label, path in arrays.items():
        ax.plot(*path.T, ".-", linewidth=1, markersize=4, label=label)
    ax.set(xlabel="x[0]", ylabel="x[1]", aspect="equal")
    _name_lines(ax)
    return ax


def stability_map(
    learning_rates: ArrayLike,
    momenta: ArrayLike,
    gaps: ArrayLike,
    edge: ArrayLike | Callable[[np.ndarray], ArrayLike] | None = None,
    *,
    label: str = "final gap",
    ax: "Axes | None" = None,
) -> "Axes":
    """The outcome of a (step, momentum) sweep in colour, on a log scale, with the runs that diverged in grey.

    Args:
        gaps: shape (learning rates, momenta), as a sweep gives `value`; a last axis of seeds is averaged.
        edge: the largest stable step at each of `momenta`, or a function of them: see `theory.stability_edge`.

    >>> stability_map([0.5, 3.0], [0.0, 0.5], [[1e-3, 1e-6], [np.inf, 1.0]], lambda beta: 2 + 2 * beta).get_ylabel()
    'momentum'
    """
    from matplotlib import colormaps, colors

    etas, betas, gaps = (np.asarray(values, float) for values in (learning_rates, momenta, gaps))
    if etas.ndim != 1 or betas.ndim != 1 or gaps.ndim > 3 or gaps.shape[:2] != (etas.size, betas.size):
        raise ValueError(f"gaps must have shape (learning rates, momenta) = {etas.size, betas.size}; got {gaps.shape}")
    gaps = gaps.reshape(etas.size, betas.size, -1).mean(axis=-1)
    shown = gaps[np.isfinite(gaps) & (gaps > 0)]
    low, high = (shown.min(), shown.max()) if shown.size else (1.0, 1.0)
    columns, rows = np.argsort(etas), np.argsort(betas)
    cells = np.ma.masked_invalid(np.maximum(gaps, low)[np.ix_(columns, rows)].T)

    ax = _axes(ax)
    palette, scale = colormaps["viridis"].with_extremes(bad="0.85"), colors.LogNorm(low, max(high, 10 * low))
    mesh = ax.pcolormesh(etas[columns], betas[rows], cells, cmap=palette, norm=scale, shading="nearest")
    ax.figure.colorbar(mesh, ax=ax).set_label(label, parse_math=False)
    ax.set(xlabel="learning rate", ylabel="momentum", xlim=ax.get_xlim(), ylim=ax.get_ylim())
    if edge is not None:
        limits = np.broadcast_to(edge(betas) if callable(edge) else edge, betas.shape)
        ax.plot(limits[rows], betas[rows], color="tab:red", linewidth=2, label="predicted edge")
        _name_lines(ax)
    return ax
