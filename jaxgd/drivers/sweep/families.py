"""A sweep's settings sorted into families, each of which is one program."""

import copy
import functools
import os
import sys
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._checks import same_shapes
from jaxgd._tree import Tree
from jaxgd._user_code import reveal
from jaxgd.batches.arrays import size_in_bytes
from jaxgd.drivers import arguments, method, schedule
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.job import Outline
from jaxgd.drivers.start import Start, is_function, read_start, settings_named_by
from jaxgd.drivers.sweep.folds import Split
from jaxgd.drivers.sweep.lanes import Lanes, Recipe
from jaxgd.drivers.sweep.settings import Routes, Setting, Space, is_numbers
from jaxgd.optimizers.rule import check_scalar
from jaxgd.problems import Problem
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler, Description
from jaxgd.tracing.functions import pick

NOT_TRACEABLE = (TypeError, IndexError, ValueError)  # JAX's ways to say that a traced float will not do
SAMPLES_FOR_A_RUNG = 8  # the iterates, at least, whose mean ranks a lane


class Family(NamedTuple):
    """The lanes of one fold that differ only in their seeds and in mapped numbers."""

    lanes: Lanes
    variants: np.ndarray  # for each of its settings, the place of that setting and this fold in the flat sweep
    start: Start  # whose arrays have the axes (seed, setting); while it is planned, its first lane's
    lane: Description  # of one lane's first step and report, with its carry and its `outline`

    @property
    def outline(self) -> Outline:
        return self.lane.shapes[1]


def _one_lane(lanes: Lanes, params: Tree, model_state: Tree, fetched: Any) -> tuple[Carry, Outline]:
    """A step and a report of the first lane. It is only traced, and fails if a mapped number has to be concrete."""
    job = lanes.job_for({name: values[0] for name, values in lanes.mapped.items()})
    job = job.replace(seed=job.seed[0])
    carry = job.start(params, model_state)
    job.step(carry.state, jnp.int32(0), fetched)
    if not job.observers.has_batch_means:
        job.solver().report(carry.state)
    return carry, job.outline(params, model_state)


def _check_memory(families: list[Family], seeds: int) -> None:
    """Refuse lanes that cannot fit this machine. Each is held twice at least: as it runs, and in the result."""
    needed = sum(2 * seeds * len(family.variants) * size_in_bytes(family.lane.shapes[0]) for family in families)
    memory = np.inf if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ValueError(
            f"the lanes' parameters and states would take {needed / 2**30:,.0f} GiB, over the limit of this machine's "
            f"memory, {memory / 2**30:,.0f} GiB: use fewer seeds or settings, or run them in several sweeps"
        )


def _identity(value: Any) -> Any:
    """Equal for values that are surely the same setting."""
    if type(value) in (tuple, list):
        return type(value), *map(_identity, value)
    return (type(value), value) if value is None or isinstance(value, int | float | str) else id(value)


def _same_form(one: Start, other: Start) -> bool:
    """Whether two starts differ only in the values of their parameters and of their model's state."""
    if one is other:
        return True
    if not same_shapes((one.params, one.model_state), (other.params, other.model_state)):
        return False
    pairs = zip(reveal(one.view.others), reveal(other.view.others), strict=True)
    return one.view.dtypes == other.view.dtypes and all(np.array_equal(*pair) for pair in pairs)


class Planner:
    """Makes the families of one call of `sweep`."""

    def __init__(
        self,
        compiler: Compiler,
        space: Space,
        splits: list[Split],
        factories: list[Any],
        routes: Routes,
        x0: Any,
        seeds: np.ndarray,
        rungs: list[int],
    ) -> None:
        self.compiler = compiler
        self.space = space
        self.splits = splits
        self.factories = factories
        self.routes = routes
        self.x0 = x0
        self.seeds = seeds
        self.rungs = rungs
        self.objective, self.options, _ = splits[0]
        self.problem = self.objective if isinstance(self.objective, Problem) else None
        self.named_by_start = settings_named_by(x0) + settings_named_by(self.options.model_state)
        self.starts: dict[Hashable, Start] = {}

    def families(self) -> list[Family]:
        """Lists with a float are mapped, unless the user's code cannot trace them. All else is looped over."""
        self._check_values()
        names = [name for name in self.space.names if self._may_map(name)]
        try:
            families = self._families(names)
        except NOT_TRACEABLE:
            families = None
        if families is None:
            self._family([0], 0, [])  # a true fault comes again here
            mapped = [name for name in names if self._can_map(name)]
            families = self._families(mapped)
            self._warn_of_loops([name for name in names if name not in mapped])
        _check_memory(families, len(self.seeds))
        return [family._replace(start=self._stacked_starts(family.variants)) for family in families]

    def _values(self, name: str) -> list[Any]:
        return [setting[name] for setting in self.space.settings]

    def _may_map(self, name: str) -> bool:
        values = self._values(name)
        if not is_numbers(values) or name == "batch_size":
            return False
        if self.problem is not None and name in self.problem.keywords:  # a Problem makes floats of its own accord
            return len(set(values)) > 1
        return float in map(type, values)

    def _can_map(self, name: str) -> bool:
        others = [other for other in self.space.names if not self._may_map(other)]
        try:
            for ids in self._alike(others):
                self._family(ids[:1], 0, [name])
        except NOT_TRACEABLE:
            return False
        return True

    def _warn_of_loops(self, names: list[str]) -> None:
        counts = {name: count for name in names if (count := len(set(self._values(name)))) > 1}
        if counts:
            warnings.warn(
                f"{' and '.join(counts)} cannot be traced, so each of the {max(counts.values())} values compiles a "
                "program of its own. To map them, use the number only in arithmetic: for a schedule's peak, build the "
                "schedule with a peak of 1.0, and pass lambda step: learning_rate * schedule(step)",
                stacklevel=4,
            )

    def _which_factory(self, index: int) -> int:
        return index * len(self.factories) // len(self.space.settings)

    def _optimizer(self, index: int) -> Any:
        """The optimizer of a setting, made from its concrete values."""
        which = self._which_factory(index)
        factory = self.factories[which]
        if not callable(factory):
            return factory
        values = pick(self.space.settings[index], self.routes.factories[which])
        if type(values.get("learning_rate")) in (int, float):
            check_scalar("learning_rate", values["learning_rate"])  # optax's factories check nothing
        return factory(**values)

    def _check_values(self) -> None:
        """Build a method from each value while it is still concrete, so that a bad one is refused."""
        firsts: dict[Hashable, int] = {}
        for index, setting in enumerate(self.space.settings):
            for name, value in setting.items():
                firsts.setdefault((self._which_factory(index), name, _identity(value)), index)
        for index in sorted(set(firsts.values())):
            setting = self.space.settings[index]
            problem = self.problem and self.problem.with_keywords(**pick(setting, self.problem.keywords))
            method.check_method(problem, self._optimizer(index), self.options.prox, None)

    def _alike(self, looped: list[str]) -> list[list[int]]:
        """The settings that share their optimizer, the values of the `looped` names, and the form of their model."""
        groups: dict[Hashable, list[int]] = {}
        forms: list[Start] = []
        for index, setting in enumerate(self.space.settings):
            start = self._start(0, setting)
            form = next((i for i, other in enumerate(forms) if _same_form(start, other)), len(forms))
            if form == len(forms):
                forms.append(start)
            shared = self._which_factory(index), form, *(_identity(setting[name]) for name in looped)
            groups.setdefault(shared, []).append(index)
        return list(groups.values())

    def _families(self, mapped: list[str]) -> list[Family]:
        groups = self._alike([name for name in self.space.names if name not in mapped])
        return [self._family(ids, fold, mapped) for ids in groups for fold in range(len(self.splits))]

    def _family(self, ids: list[int], fold: int, mapped: list[str]) -> Family:
        objective, options, held_out = self.splits[fold]
        settings = [self.space.settings[index] for index in ids]
        shared = pick(settings[0], [name for name in self.space.names if name not in mapped])
        if "batch_size" in shared:
            options = copy.copy(options)
            options.batch_size = shared["batch_size"]
        given = arguments.Settings(
            shared, {name: float(settings[0][name]) for name in mapped}, self.routes.objective, held_out
        )
        first = self._start(0, settings[0])
        job = arguments.resolve(self.compiler, objective, self._optimizer(ids[0]), first, self.seeds[0], options, given)
        if self.rungs:
            longest = max(self.rungs[0] // 4 // SAMPLES_FOR_A_RUNG, 1)
            observers = job.observers.replace(rungs=np.array(self.rungs, np.int32))
            job = job.replace(observers=observers, block=schedule.longest_divisor(job.block, longest))

        dtype = jax.dtypes.canonicalize_dtype(float)
        values = {name: np.array([setting[name] for setting in settings], dtype) for name in mapped}
        lanes = Lanes(job.replace(seed=self.seeds), values, self._recipe(ids[0], job.objective.problem, shared, mapped))
        fetched = options.feeder and (options.feeder.idle().batches, np.int32(0))
        alone = Packed(lanes.select(np.zeros(1, int), np.zeros(1, int)))
        lane = self.compiler.describe(_one_lane, alone, first.params, first.model_state, fetched)
        return Family(lanes, np.array(ids) * len(self.splits) + fold, first, lane)

    def _recipe(self, index: int, problem: Problem | None, shared: Setting, mapped: list[str]) -> Recipe | None:
        which = self._which_factory(index)
        optimizer = self.factories[which]
        names = self.routes.factories[which]
        if not names.union(problem.keywords if problem else ()).intersection(mapped):
            return None
        if callable(optimizer):
            optimizer = functools.partial(optimizer, **pick(shared, names))
        return Recipe.of(optimizer, self.options.prox, problem, names.intersection(mapped))

    def _start(self, seed_index: int, setting: Setting) -> Start:
        """Lanes that give the same to `x0` and to `model_state` share one call of them."""
        depends_on_seed = is_function(self.x0) or is_function(self.options.model_state)
        key = seed_index if depends_on_seed else 0, *(_identity(setting.get(name)) for name in self.named_by_start)
        if key not in self.starts:
            self.starts[key] = read_start(
                self.objective, self.x0, self.options.model_state, self.seeds[seed_index], setting
            )
        return self.starts[key]

    def _stacked_starts(self, variants: np.ndarray) -> Start:
        settings = [self.space.settings[variant // len(self.splits)] for variant in variants]
        depends_on_seed = is_function(self.x0) or is_function(self.options.model_state)
        seeds = range(len(self.seeds) if depends_on_seed else 1)
        distinct = settings if self.named_by_start else settings[:1]
        starts = [self._start(seed, setting) for seed in seeds for setting in distinct]
        view = starts[0].view
        for start in starts[1:]:
            pairs = zip(view.others, start.view.others, strict=True)
            if not all(np.all(one == other) for one, other in pairs if isinstance(one, jax.Array)):
                raise ValueError("x0 may vary with the seed only in its floating arrays; got other arrays that differ")

        def stack(*leaves: Any) -> np.ndarray:
            table = np.stack(leaves).reshape(len(seeds), len(distinct), *leaves[0].shape)
            return np.broadcast_to(table, (len(self.seeds), len(settings), *leaves[0].shape))

        params, model_state = jax.tree.map(stack, *((start.params, start.model_state) for start in starts))
        return Start(params, view, model_state)
