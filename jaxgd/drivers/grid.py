"""A sweep's grid, and the lanes that it makes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxgd._tree import Node, Tree, static
from jaxgd.drivers import inputs
from jaxgd.drivers.job import Job
from jaxgd.optimizers.rule import check_scalar
from jaxgd.solvers.objective import freeze, thaw

Grid = dict[str, list[Any]]


def read_grid(grid: Mapping[str, Iterable[Any]] | None) -> Grid:
    """Each name's values as a list, with numbers as Python's own."""
    if grid is not None and not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict from names to lists of values; got {type(grid).__name__}")
    table = {}
    for name, values in (grid or {}).items():
        values = np.asarray(values) if hasattr(values, "__array__") else values
        if not isinstance(values, Iterable) or isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0:
            raise TypeError(f"grid[{name!r}] must be a list of values; got {values!r}")
        table[name] = [value.item() if getattr(value, "shape", None) == () else value for value in values]
        if not table[name]:
            raise ValueError(f"grid[{name!r}] must hold at least one value; got none")
    return table


def is_numbers(values: Iterable[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def objective_names(grid: Grid, job: Job, factory: Callable[..., Any] | None) -> frozenset[str]:
    """The names of the grid that go to the objective. The rest go to the factory."""

    def named(parameters: list[Any], positional: int) -> list[str]:
        taken = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:positional]
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p not in taken]

    objective = job.objective
    own = [] if objective.problem is not None else list(inputs.keywords_of(objective.f).values())
    positional = 1 + (job.source.data is not None) + len(objective.args)
    ours = list(objective.problem.keywords) if objective.problem is not None else named(own, positional)
    ours = [name for name in ours if name != "key"]
    parameters = [] if factory is None else list(inputs.keywords_of(factory).values())
    theirs = named(parameters, 0)
    open_ended = [any(p.kind is p.VAR_KEYWORD for p in side) for side in (own, parameters)]
    for name in grid:
        if name in ours and name in theirs:
            raise ValueError(f"grid[{name!r}] names an argument of both the optimizer and the objective; rename one")
        if name not in ours + theirs and sum(open_ended) != 1:
            raise ValueError(
                f"grid[{name!r}] names nothing: the optimizer takes {theirs} and the objective takes {ours}. "
                "To sweep anything else, such as a prox's strength, make it an argument of your own optimizer factory"
            )
    missing = [p.name for p in parameters if p.name in theirs and p.default is p.empty and p.name not in grid]
    if missing:
        raise ValueError(f"grid must give values for the optimizer's {missing}; got {list(grid)}")
    return frozenset(name for name in grid if name in ours or (name not in theirs and open_ended[0]))


class Lanes(Node):
    """Seeds by settings of one job. Every array of theirs has those two leading axes."""

    job: Job  # whose seed is an array
    factory: Callable[..., optax.GradientTransformation] | None
    mapped: dict[str, Any]  # for each name, an array over the settings
    looped: dict[str, Any]  # for each name, the value that all these settings share
    for_objective: frozenset[str] = static()
    turn: int | None = static(default=None)  # how many settings at once can pass over all the data within the cache

    @property
    def spacing(self) -> int:
        return self.job.spacing

    def job_for(self, values: dict[str, Any]) -> Job:
        """The job of the setting with these mapped values."""
        values = thaw(self.looped) | values
        keywords = {name: value for name, value in values.items() if name in self.for_objective}
        arguments = {name: value for name, value in values.items() if name not in self.for_objective}
        if type(arguments.get("learning_rate")) in (int, float):
            check_scalar("learning_rate", arguments["learning_rate"])  # optax's factories check nothing
        optimizer = self.job.optimizer if self.factory is None else self.factory(**arguments)
        return self.job.replace(objective=self.job.objective.with_keywords(keywords), optimizer=optimizer)

    def select(self, seeds: np.ndarray, settings: np.ndarray) -> "Lanes":
        mapped = {name: values[settings] for name, values in self.mapped.items()}
        return self.replace(job=self.job.replace(seed=self.job.seed[seeds]), mapped=mapped)

    def map(
        self, f: Callable[..., Tree], *trees: Tree, per_seed: tuple[Tree, ...] = (), in_turns: bool = False
    ) -> Tree:
        """f(job, *per_seed, *trees) for each lane.

        Settings are the inner axis, so that those of a seed share its batch: their products are one matrix product.
        """

        def of_seed(seed: jax.Array, shared: tuple[Tree, ...], trees: tuple[Tree, ...]) -> Tree:
            def lane(values: dict[str, Any], trees: tuple[Tree, ...]) -> Tree:
                return f(self.job_for(values).replace(seed=seed), *shared, *trees)

            if in_turns and self.turn is not None:
                return jax.lax.map(
                    lambda each: lane(*each), (self.mapped, trees), batch_size=self.turn if self.turn > 1 else None
                )
            return _vmap(lane, self.mapped, trees)

        return _vmap(of_seed, self.job.seed, per_seed, trees)


def _vmap(f: Callable[..., Tree], leader: Tree, *rest: Tree) -> Tree:
    """`jax.vmap`, but for an axis of length 1, which would turn XLA's matrix products into slower batched ones."""
    if any(x.shape[0] > 1 for x in jax.tree.leaves(leader)):
        return jax.vmap(f)(leader, *rest)
    return jax.tree.map(lambda x: x[None], f(*jax.tree.map(lambda x: x[0], (leader, *rest))))


def families(grid: Grid, template: Lanes, mapped: list[str]) -> list[tuple[Lanes, np.ndarray]]:
    """For each combination of the names that are not `mapped`, its lanes and its settings' flat places in the grid."""
    shape = [len(values) for values in grid.values()]
    places = np.arange(int(np.prod(shape))).reshape(shape)
    looped = [name for name in grid if name not in mapped]
    found = []
    for choice in np.ndindex(*(len(grid[name]) for name in looped)):
        chosen = dict(zip(looped, choice, strict=True))
        ids = np.ravel(places[tuple(chosen.get(name, slice(None)) for name in grid)])
        index = dict(zip(grid, np.unravel_index(ids, shape) if grid else (), strict=True))
        values = {name: np.array(grid[name], jax.dtypes.canonicalize_dtype(float))[index[name]] for name in mapped}
        fixed = freeze({name: grid[name][i] for name, i in chosen.items()}, (int, float))
        found.append((template.replace(mapped=values, looped=fixed), ids))
    return found
