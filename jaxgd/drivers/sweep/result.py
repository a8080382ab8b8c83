"""What `sweep` returns."""

import collections
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import plot
from jaxgd._tree import Tree, static
from jaxgd.drivers.result import BAD_START, DivergedError, Result
from jaxgd.drivers.stopping import Status
from jaxgd.drivers.sweep.axes import lane_of_family
from jaxgd.drivers.sweep.settings import Setting, is_numbers
from jaxgd.plot.runs import check_column
from jaxgd.storage.names import name_of

TABLE_ROWS = 20
TABLE_METRICS = 4
CURVES = 8
NUMBERS = ("score", "value", "grad_norm", "gap", "steps", "evaluations")  # the fields that a data frame has


class _Winner(NamedTuple):
    hyperparams: dict[str, Any]
    score: float
    params: Tree


class Best(_Winner):
    """The winner of a sweep. It unpacks as `hyperparams, score, params`.

    Attributes:
        hyperparams: its setting.
        score: the mean over its seeds and folds.
        params: those of its best seed, and with folds of the first fold.
        model_state: the model's state that goes with `params`.
        run: that lane, as a `Result`.
    """

    model_state: Tree
    run: Result


class Sweep(Result):
    """Many runs: `Result`'s fields as NumPy arrays, with leading axes. `runs[i, j]` is one lane, as a `Result`.

    The axes are the optimizer if there are several, the grid's names in order (a list of settings is one axis), the
    seed, and the fold if there are folds. Rows of `history` that a lane did not reach are NaN, with step -1. `params`,
    `model_state` and `state` are None where their shapes differ from setting to setting: take those from a lane.

    Attributes:
        score: each lane's `score(params)`, by default its value; inf after divergence.
        grid: the names and their values, or the list of settings.
        settings: every setting as a dict, in the order of the axes.
        seeds: the seeds.
        folds: the number of folds, or 0.
    """

    grid: Any = static(default=None)
    settings: list[Setting] = static(default=None)
    seeds: list[int] = static(default=None)
    folds: int = static(default=0)
    _shown_steps: Any = None  # of the row that each lane's `params` are from
    _families: Any = None  # the parameters and states, in parts that each have one shape

    def stored(self) -> dict[str, Tree]:
        fields = {name: value for name, value in vars(self).items() if name not in ("params", "model_state", "state")}
        return fields | {"grid": _with_names(self.grid), "settings": _with_names(self.settings)}

    def __getitem__(self, index: int | tuple[int, ...]) -> Result:
        """One lane, given an integer for each axis."""
        index = index if isinstance(index, tuple) else (index,)
        if len(index) != self.status.ndim or not all(isinstance(i, int | np.integer) for i in index):
            raise IndexError(f"a lane needs one integer for each of the axes {self.status.shape}; got {index}")
        flat = int(np.arange(self.status.size).reshape(self.status.shape)[index])
        setting, seed, fold = np.unravel_index(flat, self._by_setting(self.status).shape)
        reached = self.history["step"][index] >= 0
        return Result(
            **lane_of_family(self._families, seed, setting * max(self.folds, 1) + fold),
            **{name: getattr(self, name)[index] for name in ("value", "grad_norm", "gap", "score")},
            steps=int(self.steps[index]),
            status=Status(self.status[index]),
            history=jax.tree.map(lambda column: column[index][reached], self.history),
            evaluations=int(self.evaluations[index]),
            batch_values=None if self.batch_values is None else self.batch_values[index],
            batch_steps=self.batch_steps,
            _has_batch_means=self._has_batch_means,
        )

    def _by_setting(self, x: np.ndarray) -> np.ndarray:
        """`x` with the axes (setting, seed, fold, ...)."""
        return x.reshape(len(self.settings), len(self.seeds), max(self.folds, 1), *x.shape[self.status.ndim :])

    def _ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """Each setting's mean score, inf if it cannot win; and the settings from best to worst."""
        scores = self._by_setting(self.score).astype(float)
        status = self._by_setting(self.status)
        is_out = np.isin(status, (Status.DIVERGED, Status.PRUNED)) | np.isnan(scores)
        mean = np.where(is_out, np.inf, scores).mean((1, 2))
        diverged = (status == Status.DIVERGED).any((1, 2))
        steps = self._by_setting(self.steps).max((1, 2))
        return mean, np.lexsort((scores.mean((1, 2)), -steps, diverged, mean))

    def best(self) -> Best:
        """The setting with the lowest mean score over its seeds and folds, of those that none diverged or was pruned.

        It warns if the winner is the largest or the smallest, other than 0, of a grid's three or more numbers.
        """
        mean, order = self._ranking()
        winner = order[0]
        if mean[winner] == np.inf:
            raise self._no_winner()
        hyperparams = dict(self.settings[winner])
        for name, values in self.grid.items() if isinstance(self.grid, dict) else ():
            value = hyperparams[name]
            if is_numbers(values) and len(set(values)) > 2 and value != 0 and value in (min(values), max(values)):
                advice = "widen it or, if it is a penalty, pass a validation score"
                warnings.warn(f"the best {name}, {value:g}, lies on the edge of its range: {advice}", stacklevel=2)
        seed = self._by_setting(self.score)[winner].mean(1).argmin()
        flat = self._by_setting(np.arange(self.status.size).reshape(self.status.shape))[winner, seed, 0]
        run = self[np.unravel_index(flat, self.status.shape)]  # type: ignore[index]
        best = Best(hyperparams, float(mean[winner]), run.params)
        best.model_state = run.model_state
        best.run = run
        return best

    def _no_winner(self) -> Exception:
        if not np.isfinite(self.history["value"]).any():
            return DivergedError(f"no setting ran: {BAD_START}", self)
        if not np.any(self.status == Status.DIVERGED):
            return ValueError("no setting has a finite score on every seed: check the score function")
        return DivergedError("every setting diverged on some seed: lower the step (learning_rate)", self)

    def _metrics(self) -> dict[str, np.ndarray]:
        """The metrics and recorded numbers of each lane, at the row that its `params` are from."""
        steps = self.history["step"]
        is_shown = (steps == self._shown_steps[..., None]) & (steps >= 0)
        row = is_shown.argmax(-1)[..., None]
        return {
            name: np.where(is_shown.any(-1), np.take_along_axis(column, row, -1)[..., 0], np.nan)
            for name, column in self.history.items()
            if name not in ("step", *NUMBERS) and getattr(column, "shape", None) == steps.shape
        }

    def to_dataframe(self) -> Any:
        """A pandas table with a row for each lane: its setting, seed and fold, its outcome, and its metrics."""
        import pandas as pd

        setting, seed, fold = np.indices(self._by_setting(self.status).shape).reshape(3, -1)
        lanes: dict[str, Any] = {"seed": np.array(self.seeds)[seed]} | ({"fold": fold} if self.folds else {})
        lanes |= {name: getattr(self, name).ravel() for name in NUMBERS}
        lanes["status"] = [Status(status).name for status in self.status.flat]
        lanes |= {name: values.ravel() for name, values in self._metrics().items()}
        settings = [{name: _storable(value) for name, value in each.items()} for each in self.settings]
        return pd.concat([pd.DataFrame([settings[i] for i in setting]), pd.DataFrame(lanes)], axis=1)

    def __repr__(self) -> str:
        order = self._ranking()[1]
        metrics = dict(list(self._metrics().items())[:TABLE_METRICS])
        lines = [[*self.settings[0], "score", "spread", *metrics, "steps", "status"]]
        lines += [self._line(setting, metrics) for setting in order[:TABLE_ROWS]]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines]
        if len(order) > TABLE_ROWS:
            table.append(f"and {len(order) - TABLE_ROWS} more; to_dataframe() has them all")
        folds = f" x {self.folds} folds" if self.folds else ""
        return "\n".join([f"Sweep of {len(order)} settings x {len(self.seeds)} seeds{folds}, best first", *table])

    def _line(self, setting: int, metrics: dict[str, np.ndarray]) -> list[str]:
        scores = self._by_setting(self.score)[setting].astype(float)
        tally = collections.Counter(Status(status).name for status in self._by_setting(self.status)[setting].flat)
        return [
            *map(_show, self.settings[setting].values()),
            f"{scores.mean():.6g}",
            f"{scores.std():.2g}" if np.isfinite(scores).all() else "-",
            *(f"{self._by_setting(values)[setting].mean():.4g}" for values in metrics.values()),
            str(self._by_setting(self.steps)[setting].max()),
            ", ".join(name if len(tally) == 1 else f"{count} {name}" for name, count in tally.items()),
        ]

    def plot(self, name: str = "value", ax: Any = None) -> Any:
        """Draw a column of the best settings' history, with bands over the seeds; and the score against the step size.

        `ax` is a pair of matplotlib axes, and the pair is returned. Without a `learning_rate`, the score is drawn
        against the grid's first name.
        """
        check_column(self.history, name)
        ax = plot.pair() if ax is None else ax
        self._plot_curves(name, ax[0])
        self._plot_scores(ax[1])
        return ax

    def _plot_curves(self, name: str, ax: Any) -> None:
        steps = self.history["step"]
        values = self.history[name]
        if name == "value" and self._needs_batch_values():
            name = "value on the training batch"
            values = self.batch_values
            steps = np.where(np.isnan(values), -1, self.batch_steps)
        diverged = (self._by_setting(self.status) == Status.DIVERGED).any((1, 2))
        shown = [setting for setting in self._ranking()[1][:CURVES] if not diverged[setting]]
        steps, values = (x.reshape(len(self.settings), -1, x.shape[-1])[shown] for x in (steps, values))
        plot.curves(steps, values, [_label(self.settings[setting]) for setting in shown], ax=ax)
        ax.set_ylabel(name, parse_math=False)

    def _plot_scores(self, ax: Any) -> None:
        """A series for each optimizer and, in a grid, for each combination of its other names."""
        is_grid = isinstance(self.grid, dict)
        settings = self.settings if self.settings[0] else [{"setting": "only"}]
        along = min(settings[0], key=lambda name: (name != "learning_rate", name == "optimizer"))
        series: dict[str, list[int]] = {}
        for index, setting in enumerate(settings):
            apart = {name: setting[name] for name in setting if name != along and (is_grid or name == "optimizer")}
            series.setdefault(_label(apart), []).append(index)
        lengths = {len(indices) for indices in series.values()}
        members = np.array(list(series.values()) if len(lengths) == 1 else [range(len(settings))])
        x = [settings[index][along] for index in members[0]]
        scores = self.score.reshape(len(settings), -1)[members]
        pruned = (self.status == Status.PRUNED).reshape(len(settings), -1).any(-1)[members]
        labels = list(series) if len(lengths) == 1 else [""]
        plot.scores(x if is_numbers(x) else list(map(_show, x)), scores, labels, ax=ax, pruned=pruned, joined=is_grid)
        ax.set_xlabel(along, parse_math=False)


def _with_names(node: Any) -> Any:
    """`node` with each object in it `_storable`. Its dicts keep their order, which is that of the axes."""
    if type(node) is dict:
        return {name: _with_names(child) for name, child in node.items()}
    return type(node)(map(_with_names, node)) if type(node) in (list, tuple) else _storable(node)


def _storable(value: Any) -> Any:
    """A setting's value if it is data, and else its name."""
    is_data = value is None or isinstance(value, int | float | str | tuple | list | dict | np.ndarray | jax.Array)
    return value if is_data and not hasattr(value, "_fields") else name_of(value)


def _show(value: Any) -> str:
    return name_of(value)[:40]


def _label(setting: Setting) -> str:
    return ", ".join(
        _show(value) if name == "optimizer" else f"{name}={_show(value)}" for name, value in setting.items()
    )
