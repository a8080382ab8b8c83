"""Many lanes as one job: seeds by settings, where the settings differ only in numbers that can be traced."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxgd._tree import Node, Tree, static
from jaxgd._user_code import Opaque, afresh
from jaxgd.drivers import method
from jaxgd.drivers.job import Job
from jaxgd.drivers.method import Method
from jaxgd.problems import Problem
from jaxgd.tracing.functions import pick


class Recipe(Node):
    """How to make a lane's optimizer and prox from its mapped numbers."""

    optimizer: Any  # a factory that has been given the lanes' shared settings, a transformation, or None
    prox: Any
    problem: Problem | None
    names: frozenset[str] = static()  # of the numbers that the factory takes

    @classmethod
    def of(cls, optimizer: Any, prox: Any, problem: Problem | None, names: frozenset[str]) -> Recipe:
        def hidden(x: Any) -> Any:
            return Opaque(x) if method.is_foreign(x) or isinstance(x, optax.MultiSteps) else method.plain(x)

        optimizer, prox = jax.tree.map(hidden, (optimizer, prox), is_leaf=method.is_foreign)
        return cls(optimizer, prox, problem, names)

    def __call__(self, values: dict[str, Any]) -> Method:
        """The numbers in the method are traced outputs of the factory, and each foreign function calls it anew."""

        def filled(leaf: Any) -> Any:
            return _Made(self, values, leaf) if isinstance(leaf, _Place) else leaf

        return jax.tree.map(filled, afresh(_skeleton, self, values), is_leaf=lambda x: isinstance(x, _Place))

    def parts(self, values: dict[str, Any]) -> tuple[list[Any], Any]:
        """The numbers and the foreign functions of the method, and its structure. It runs the user's factory."""
        optimizer = self.optimizer(**pick(values, self.names)) if callable(self.optimizer) else self.optimizer
        problem = self.problem and self.problem.with_keywords(**pick(values, self.problem.keywords))
        return jax.tree.flatten(method.settle(problem, optimizer, self.prox), is_leaf=method.is_foreign)


class _Place(Node):
    """Where a foreign function stands among the `parts` of a method."""

    index: int = static()


def _skeleton(recipe: Recipe, values: dict[str, Any]) -> Method:
    parts, structure = recipe.parts(values)
    return structure.unflatten(_Place(i) if method.is_foreign(x) else method.plain(x) for i, x in enumerate(parts))


class _Made(Node):
    """A foreign function that a factory makes, such as a schedule or the `update` of `optax.adam`."""

    recipe: Recipe
    values: dict[str, Any]
    place: _Place

    def __call__(self, *args: Tree, **extras: Tree) -> Tree:
        return afresh(_call_made, self, args, extras)


def _call_made(made: _Made, args: tuple[Tree, ...], extras: dict[str, Tree]) -> Tree:
    return method.call_foreign(made.recipe.parts(made.values)[0][made.place.index], args, extras)


class Lanes(Node):
    """Seeds by settings of one job. Every array of theirs has those two leading axes."""

    job: Job  # of the first setting, with an array of seeds
    mapped: dict[str, Any]  # for each name, an array over the settings
    recipe: Recipe | None  # None where all the lanes have the job's optimizer and prox
    turn: int | None = static(default=None)  # how many settings at once can pass over all the data within the cache

    @property
    def first(self) -> Job:
        return self.job

    def job_for(self, values: dict[str, Any]) -> Job:
        """The job of the setting with these mapped values."""
        job = self.job.replace(objective=self.job.objective.with_settings(values))
        return (
            job
            if self.recipe is None
            else job.replace(method=self.recipe(values).replace(searches=job.method.searches))
        )

    def select(self, seeds: np.ndarray, settings: np.ndarray) -> Lanes:
        mapped = {name: values[settings] for name, values in self.mapped.items()}
        return self.replace(job=self.job.replace(seed=self.job.seed[seeds]), mapped=mapped)

    def map(self, f: Callable[..., Tree], *trees: Tree, in_turns: bool = False) -> Tree:
        """f(job, *trees) for each lane.

        Settings are the inner axis, so that those of a seed share its batch: their products are one matrix product.
        """

        def of_seed(seed: jax.Array, trees: tuple[Tree, ...]) -> Tree:
            def lane(values: dict[str, Any], trees: tuple[Tree, ...]) -> Tree:
                return f(self.job_for(values).replace(seed=seed), *trees)

            if in_turns and self.turn is not None:
                batch_size = self.turn if self.turn > 1 else None
                return jax.lax.map(lambda each: lane(*each), (self.mapped, trees), batch_size=batch_size)
            return _vmap(lane, self.mapped, trees)

        return _vmap(of_seed, self.job.seed, trees)


def _vmap(f: Callable[..., Tree], *trees: Tree) -> Tree:
    """`jax.vmap`, but for an axis of length 1, which would turn XLA's matrix products into slower batched ones."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(f)(*trees)
    return jax.tree.map(lambda x: jax.numpy.asarray(x)[None], f(*jax.tree.map(lambda x: x[0], trees)))
