"""A sweep's settings: reading them from a grid or a list, and which of the user's functions each one is for."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from jaxgd import _checks
from jaxgd.drivers.arguments import objective_signature
from jaxgd.drivers.options import Options
from jaxgd.drivers.start import is_function, read_seed, settings_named_by
from jaxgd.problems import Problem
from jaxgd.tracing.functions import Signature

MAX_LANES = 10**6
OFFERED = {"key", "model_state", "held_out"}  # keywords that are no settings

Setting = dict[str, Any]


class Space(NamedTuple):
    """The settings of a sweep, in the order of their axes."""

    grid: dict[str, list[Any]] | list[Setting]  # as the user wrote it
    settings: list[Setting]
    shape: tuple[int, ...]
    optimizers: dict[Any, Any] | None  # by name, where the first axis is "optimizer"

    @property
    def names(self) -> list[str]:
        return [name for name in self.settings[0] if self.optimizers is None or name != "optimizer"]


def check_lanes(count: int, what: str) -> None:
    if count > MAX_LANES:
        raise ValueError(
            f"{what} would make {count:,} lanes, over the limit of {MAX_LANES:,} for a sweep: "
            "use fewer seeds, or pass a random sample of the settings as a list"
        )


def _listed(values: Iterable[Any], what: str) -> list[Any]:
    """A list, unless there are too many values. An endless iterator is refused too."""
    if isinstance(values, Sized):
        check_lanes(len(values), what)
    listed = list(itertools.islice(values, MAX_LANES + 1))
    check_lanes(len(listed), what)
    return listed


def read_seeds(seeds: Any) -> np.ndarray:
    if not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        count = _checks.count("seeds", seeds, 1, 2**63)
        check_lanes(count, "seeds")
        return np.arange(count, dtype=np.uint32)
    listed = [read_seed("each of seeds", seed) for seed in _listed(seeds, "seeds")]
    if not listed:
        raise ValueError("seeds must be a count or a list of at least one integer; got an empty list")
    return np.array(listed)


def read_space(grid: Any, optimizer: Any, repeats: int) -> Space:
    """The settings of a grid or a list, for each optimizer. Each will run `repeats` times."""
    optimizers = dict(optimizer) if isinstance(optimizer, Mapping) else None
    if optimizers == {}:
        raise ValueError("optimizer must name at least one factory; got an empty dict")
    first_axis = {} if optimizers is None else {"optimizer": list(optimizers)}
    written: Any
    if grid is None or isinstance(grid, Mapping):
        table = {name: _axis(name, values) for name, values in (grid or {}).items()}
        shape = tuple(map(len, (*first_axis.values(), *table.values())))
        check_lanes(math.prod(shape) * repeats, "grid, with its seeds and folds,")
        settings = [dict(zip(table, values, strict=True)) for values in itertools.product(*table.values())]
        written = first_axis | table
    else:
        written = settings = _list_of_settings(grid)
        shape = (*map(len, first_axis.values()), len(settings))
        check_lanes(math.prod(shape) * repeats, "grid, with its seeds and folds,")
    if optimizers is not None:
        if "optimizer" in settings[0]:
            raise ValueError('grid cannot hold the name "optimizer" when optimizer is a dict, which makes that axis')
        settings = [{"optimizer": name} | setting for name in optimizers for setting in settings]
    return Space(written, settings, shape, optimizers)


def _number(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _axis(name: str, values: Any) -> list[Any]:
    values = np.asarray(values) if hasattr(values, "__array__") else values
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"grid[{name!r}] must be a list of values; got {values!r}")
    axis = [_number(value) for value in _listed(values, f"grid[{name!r}]")]
    if not axis:
        raise ValueError(f"grid[{name!r}] must hold at least one value; got none")
    return axis


def _list_of_settings(grid: Any) -> list[Setting]:
    settings = _listed(grid, "grid") if isinstance(grid, Iterable) else [grid]
    if not settings:
        raise ValueError("grid must hold at least one setting; got an empty list")
    for i, setting in enumerate(settings):
        if not isinstance(setting, Mapping):
            raise TypeError(
                "grid must be a dict from names to lists of values, or a list of settings, each a dict; "
                f"got {type(setting).__name__}"
            )
        if setting.keys() != settings[0].keys():
            raise ValueError(
                f"every setting of grid must have the same keys; setting {i} has {list(setting)}, "
                f"and the first has {list(settings[0])}"
            )
    return [{name: _number(setting[name]) for name in settings[0]} for setting in settings]


def is_numbers(values: Iterable[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


class Routes(NamedTuple):
    """The names of the settings that go to the objective, and to each factory."""

    objective: frozenset[str]
    factories: list[frozenset[str]]


def route(names: list[str], objective: Any, factories: list[Any], x0: Any, options: Options) -> Routes:
    """Give each function the settings that it names, and refuse a setting that nothing names.

    A name that no function spells out goes to the one that takes `**keywords`, if there is just one.
    """
    _check_unambiguous(names, score=options.score, record=options.record, x0=x0, model_state=options.model_state)
    if isinstance(objective, Problem):
        for_objective = list(objective.keywords)
        objective_takes_any = False
    else:
        signature = objective_signature(objective, options)
        for_objective = [name for name in signature.names if name not in OFFERED]
        objective_takes_any = signature.takes_any
    signatures = [Signature(factory if callable(factory) else lambda: None) for factory in factories]
    for_factories = list(dict.fromkeys(name for signature in signatures for name in signature.names))
    observers = [Signature(f, positional=1).required for f in (options.score, options.record) if f is not None]
    for_others = [*settings_named_by(x0), *settings_named_by(options.model_state), *itertools.chain(*observers)]

    unnamed = [name for name in names if name not in (*for_objective, *for_factories, *for_others, "batch_size")]
    if unnamed and objective_takes_any == any(signature.takes_any for signature in signatures):
        raise ValueError(
            f"grid[{unnamed[0]!r}] names nothing: the optimizer takes {for_factories} and the objective takes "
            f"{for_objective}; x0, score and record take what they name without a default. "
            "To sweep anything else, such as a prox's strength, make it an argument of your own optimizer factory"
        )
    required = [("the optimizer", signature.required) for signature in signatures]
    for who, wanted in [*required, ("x0", settings_named_by(x0))]:
        if missing := [name for name in wanted if name not in names]:
            raise ValueError(f"grid must give values for {who}'s {missing}; got {names}")

    def given(own: list[str], takes_any: bool) -> frozenset[str]:
        return frozenset(name for name in names if name in own or (takes_any and name in unnamed))

    return Routes(
        given(for_objective, objective_takes_any),
        [given(signature.names, signature.takes_any) for signature in signatures],
    )


def _check_unambiguous(names: list[str], **functions: Any) -> None:
    """Refuse a setting that a run would silently ignore."""
    if "steps" in names:
        raise ValueError(
            "grid cannot hold \"steps\": every lane runs for the sweep's own steps=. For a schedule's length, give the "
            "setting another name; to compare lengths, read the history or run one sweep for each"
        )
    for who, f in functions.items():
        defaults = Signature(f, positional=1).defaults if is_function(f) else {}
        if ambiguous := [name for name in names if name in defaults]:
            raise ValueError(
                f"{who} has a default for {ambiguous[0]!r}, which is also a setting. Drop the default to get each "
                "lane's value, or bind it with functools.partial to keep one for them all"
            )
