"""Figures that set runs beside the theory. Each draws on `ax`, or on new axes, and returns them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgd.plot.runs import _axes, _legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARGIN = 0.15  # around the paths, as a share of their extent
RESOLUTION = 150  # values of f along each side of a contour plot


def _name_lines(ax: Axes) -> None:
    """A legend of every line that was given a label, by this call or an earlier one."""
    lines = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    _legend(ax, lines, [str(line.get_label()) for line in lines])


def bound(
    steps: ArrayLike,
    gaps: ArrayLike,
    bound: ArrayLike | Callable[[np.ndarray], ArrayLike],
    *,
    label: str = "run",
    ax: Axes | None = None,
) -> Axes:
    """Show whether a run kept its guarantee: its gap, solid, under the bound, dashed, on a log scale.

    The axis goes down as far as the runs do, wherever their bounds end.

    Args:
        steps: `history["step"]`. Rows with step -1 are left out.
        gaps: `history["value"]` minus the minimum. A gap that has reached 0 is left out.
        bound: a guarantee's `bound`, or its values at `steps`. One that holds only now and then is drawn as marks.
        label: the run's name in the legend.
        ax: the axes to draw on. Pass those of an earlier call to add another run.

    >>> bound([1, 2, 3], [0.5, 0.1, 0.05], lambda t: 1 / t).get_yscale()
    'log'
    """
    from matplotlib.lines import Line2D

    steps = np.asarray(steps)
    gaps = np.asarray(gaps, float)
    if steps.ndim != 1 or gaps.shape != steps.shape:
        raise ValueError(f"steps and gaps must be lists of one length; got shapes {steps.shape} and {gaps.shape}")
    limits = np.asarray(bound(steps) if callable(bound) else bound, float)
    if limits.shape != steps.shape:
        raise ValueError(f"bound must give one value for each of {len(steps)} steps; got shape {limits.shape}")
    reached = steps >= 0
    claimed = reached & np.isfinite(limits)
    shown = np.where(gaps > 0, gaps, np.nan)[reached]

    ax = _axes(ax)
    (run,) = ax.plot(steps[reached], shown, label=label)
    holds_throughout = claimed[reached][1:].all()
    style: dict[str, Any] = {"linestyle": "--"} if holds_throughout else {"linestyle": "none", "marker": "v"}
    line = Line2D(steps[claimed], limits[claimed], color=run.get_color(), label=f"{label}: bound", **style)

    # Unlike `plot`, `add_artist` leaves the limits alone. A linear rate falls far below what any run can show.
    ax.add_artist(line)
    least_gap = min(shown[np.isfinite(shown)], default=0.0)
    ax.update_datalim(np.column_stack([steps[claimed], np.maximum(limits[claimed], least_gap)]))
    ax.set(xlabel="step", ylabel="gap", yscale="log")
    _name_lines(ax)
    return ax


def _contour_lines(ax: Axes, f: Callable[[jax.Array], jax.Array], points: np.ndarray, levels: int) -> None:
    """Draw the contour lines of f in a box around `points`."""
    margin = MARGIN * (np.ptp(points, axis=0).max() or 1)
    ticks = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, RESOLUTION)
    x, y = np.meshgrid(*ticks.T)
    values = jax.jit(jax.vmap(f))(np.stack([x.ravel(), y.ravel()], axis=1))
    heights = np.ma.masked_invalid(values).reshape(x.shape)
    shares = np.linspace(0, 1, levels + 2)[1:-1] ** 2  # squared, so that a quadratic's lines are evenly spaced
    rises = np.unique(heights.min() + heights.ptp() * shares)
    ax.contour(x, y, heights, rises, colors="0.75", linewidths=0.8, linestyles="solid")


def paths(
    f: Callable[[jax.Array], jax.Array],
    paths: ArrayLike | Mapping[str, ArrayLike],
    *,
    levels: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """Show how methods move: their paths in the plane, over the contour lines of f.

    Args:
        f: a JAX function of a point of shape (2,).
        paths: an array of shape (points, 2), such as `record=lambda x: {"x": x}` gives, or a dict of them by label.
        levels: the number of contour lines.
        ax: the axes to draw on.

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

    ax = _axes(ax)
    _contour_lines(ax, f, points, levels)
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
    ax: Axes | None = None,
) -> Axes:
    """Show which steps and momenta work: a sweep's gaps in colour, on a log scale, and the diverged runs in grey.

    Args:
        learning_rates: the sweep's steps, drawn across.
        momenta: its momenta, drawn upwards.
        gaps: shape (learning rates, momenta), as a sweep gives `value`; a last axis of seeds is averaged.
        edge: the largest stable step at each of `momenta`, or a function of them: see `theory.stability_edge`.
        label: the name on the colour bar.
        ax: the axes to draw on.

    >>> stability_map([0.5, 3.0], [0.0, 0.5], [[1e-3, 1e-6], [np.inf, 1.0]], lambda beta: 2 + 2 * beta).get_ylabel()
    'momentum'
    """
    from matplotlib import colormaps, colors

    etas = np.asarray(learning_rates, float)
    betas = np.asarray(momenta, float)
    gaps = np.asarray(gaps, float)
    if etas.ndim != 1 or betas.ndim != 1 or gaps.ndim > 3 or gaps.shape[:2] != (etas.size, betas.size):
        raise ValueError(f"gaps must have shape (learning rates, momenta) = {etas.size, betas.size}; got {gaps.shape}")
    gaps = gaps.reshape(etas.size, betas.size, -1).mean(axis=-1)
    shown = gaps[np.isfinite(gaps) & (gaps > 0)]
    low = min(shown, default=1.0)
    high = max(shown, default=1.0)
    columns = np.argsort(etas)
    rows = np.argsort(betas)
    cells = np.ma.masked_invalid(np.maximum(gaps, low)[np.ix_(columns, rows)].T)

    ax = _axes(ax)
    palette = colormaps["viridis"].with_extremes(bad="0.85")
    scale = colors.LogNorm(low, max(high, 10 * low))
    mesh = ax.pcolormesh(etas[columns], betas[rows], cells, cmap=palette, norm=scale, shading="nearest")
    ax.figure.colorbar(mesh, ax=ax).set_label(label, parse_math=False)
    ax.set(xlabel="learning rate", ylabel="momentum", xlim=ax.get_xlim(), ylim=ax.get_ylim())
    if edge is not None:
        limits = np.broadcast_to(edge(betas) if callable(edge) else edge, betas.shape)
        ax.plot(limits[rows], betas[rows], color="tab:red", linewidth=2, label="predicted edge")
        _name_lines(ax)
    return ax
