"""`sweep` itself."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgd._internals import under_trace
from jaxgd._tree import Scalar, Tree
from jaxgd.drivers.checkpoint import resume
from jaxgd.drivers.checkpoint.call import Call, Specimen
from jaxgd.drivers.execute import execute
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.options import Options
from jaxgd.drivers.result import Result
from jaxgd.drivers.sweep import path, pruning, widths
from jaxgd.drivers.sweep.families import Family, Planner
from jaxgd.drivers.sweep.fleet import Fleet
from jaxgd.drivers.sweep.folds import Split, read_folds, splits
from jaxgd.drivers.sweep.result import Sweep
from jaxgd.drivers.sweep.settings import read_seeds, read_space, route
from jaxgd.tracing.compile import Compiler


def sweep(
    objective: Callable[..., Any],
    x0: Tree = None,
    optimizer: Any = None,
    grid: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]] | None = None,
    *,
    seeds: int | Iterable[int] = 1,
    score: Callable[..., Scalar] | None = None,
    prune: bool | int = False,
    folds: Any = None,
    **as_in_minimize: Any,
) -> Sweep:
    """Run every setting of `grid` with every seed.

    A lane is the run that `minimize` gives for its setting and seed, up to rounding. Settings share a seed's batches
    and start. Lanes run in groups that fit memory, on all cores and local devices. A lane that diverges is a status.

    The objective and the factory get, by keyword, each setting that they name. `x0`, `model_state`, `score` and
    `record` get those that they name, and may have no default for them. A setting named `batch_size` sets the size of
    the batches.

    Args:
        objective: as in `minimize`. A linear model takes the settings `l1` and `l2`.
        x0: a pytree, or a function `key -> params` that is called with `jax.random.key(seed)`.
        optimizer: a factory such as `jaxgd.sgd` or `optax.adam`; a transformation, if the grid has nothing for it;
            None, for the default method; or a dict of those by name, which adds a first axis, "optimizer".
        grid: a dict of names and their values, each an axis; or a list of settings, each a dict, as one axis. Values
            among which there is a float are mapped. Any others, integers too, are looped over, and each compiles.
        seeds: a count n, for 0 .. n - 1, or a list.
        score: `score(params)`, lower is better. By default the value of the objective.
        prune: drop half of the settings at each of the steps / 8, steps / 4 and steps / 2. A number n lets every
            setting run at least n steps.
        folds: a count, or the fold of each row, for cross-validation. It adds an axis after the seeds. A lane trains
            on the other folds and is scored on its own, whose rows a `score` gets by naming `held_out`.
        **as_in_minimize: any other keyword of `minimize` but `seed`.

    >>> import jaxgd
    >>> runs = sweep(lambda x: x**2, 1.0, jaxgd.gd, {"learning_rate": [0.1, 0.5, 2.0]}, steps=20)
    >>> runs.best().hyperparams
    {'learning_rate': 0.5}
    """
    if under_trace():
        raise ValueError("sweep runs from the host, outside jit, vmap and grad; inside them, vmap minimize instead")
    if isinstance(x0, Result):
        raise TypeError("x0 of a sweep cannot be a Result: pass its params, or use checkpoint= to go on with a sweep")
    seed_array = read_seeds(seeds)
    options = _options(as_in_minimize, score).checked(objective, is_scored=folds is not None)
    resume.report_as_stored(options)
    fold_of_row = None if folds is None else read_folds(folds, objective, options)
    fold_count = 0 if fold_of_row is None else int(fold_of_row.max()) + 1
    space = read_space(grid, optimizer, len(seed_array) * max(fold_count, 1))
    if any(setting.get("batch_size", 0) is None for setting in space.settings):
        options.wants_batch_means = False  # a column means the same in every lane, and some have no batches
    factories = [optimizer] if space.optimizers is None else list(space.optimizers.values())
    routes = route(space.names, objective, factories, x0, options)
    parts = [Split(objective, options)]
    if fold_of_row is not None:
        parts = splits(fold_of_row, objective, options, has_settings=bool(routes.objective))
    rungs = pruning.rungs(prune, len(space.settings), options.steps)

    with Compiler(order=2 if options.to_minimum or None in factories else 1) as compiler:
        families = Planner(compiler, space, parts, factories, routes, x0, seed_array, rungs).families()
        is_path = path.is_path(families, options) and not rungs
        surviving = pruning.survivor_count(len(space.settings), len(rungs)) / len(space.settings)
        is_alone = is_path or compiler.debugging["disable_jit"]
        shapes = [widths.Shape(1, 1) if is_alone else widths.shape_of(family, surviving) for family in families]
        fleet = Fleet(families, shapes, space, fold_count)
        runner = Runner(compiler, options, fleet, fleet.outline())
        runner.position = {"active": np.ones(fleet.shape[1], bool), "passed": 0}
        if is_path:
            path.begin_path(fleet, runner)
            loop = functools.partial(path.follow_path, fleet)
        else:
            runner.groups = runner.started([(f.start.params, f.start.model_state) for f in families])
            loop = functools.partial(pruning.successive_halving, fleet, rungs)

        specimens = [_specimen(family) for family in families]
        call = Call(objective, optimizer, options, seed_array, specimens, space=space, families=fleet.variants)
        call = call._replace(folds=fold_of_row, rungs=rungs, prunes=bool(prune))
        return execute(runner, loop, functools.partial(fleet.result, runner), call)


def _options(keywords: dict[str, Any], score: Any) -> Options:
    keywords = {name: value for name, value in keywords.items() if name != "throw"}  # a lane never raises
    known = [field.name for field in dataclasses.fields(Options) if field.init]
    if unknown := keywords.keys() - known:
        raise TypeError(f"sweep has no argument {min(unknown)!r}; it takes {['seeds', 'prune', 'folds', *known]}")
    return Options(score=score, **keywords)


def _specimen(family: Family) -> Specimen:
    """The first seed of a family's first and last settings."""
    ends = slice(None, None, max(len(family.variants) - 1, 1))
    start = jax.tree.map(lambda x: x[:1, ends], (family.start.params, family.start.model_state))
    return Specimen(family.lanes.select(np.array([0]), np.arange(len(family.variants))[ends]), *start)
