"""The (init, step, report) triple that the loop drives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Node, Scalar, Tree, precision


class Batch(NamedTuple):
    """What one step sees."""

    data: Tree = None  # None where there is no data, and for all the rows of a Problem
    key: jax.Array | None = None  # for an objective that names `key`
    step: Scalar = 0  # the number of steps before this one
    rows: jax.Array | None = None  # where in the table `data` was drawn from


class Info(NamedTuple):
    """What a step says of itself."""

    evaluations: Scalar  # the values, gradients and Hessian-vector products that it took


class Report(NamedTuple):
    """The point that a solver would ship, measured on all the data."""

    params: Tree
    value: jax.Array  # the whole objective, penalty included
    grad_norm: jax.Array  # with a prox, the norm of the gradient mapping
    gap: jax.Array  # a proven upper bound on value - minimum; inf where there is none


class Rest(NamedTuple):
    """What a method that follows its own progress can tell the judge of a run."""

    resting: jax.Array  # whether further steps no longer shrink the gain that it predicts
    stuck: jax.Array  # whether it has nothing left to try
    point: Any  # the `Point` that it reports
    scale: jax.Array  # of each variable, from the curvature
    outlook: Any  # its `Outlook`, or None if it has not solved Newton's system


class Solver(Node):
    """A method bound to an objective. Its state is a pytree of arrays whose shapes and dtypes never change."""

    @property
    def check_every(self) -> int:
        """The steps on all the data that are worth one `report`."""
        return 16

    @property
    def budget(self) -> int:
        """The most steps of a run to `tol` that names no `steps`."""
        return 100_000

    @property
    def certified(self) -> Scalar:
        """Whether `tol` bounds `Report.gap`, and not `Report.grad_norm`. It may be a traced boolean."""
        return False

    @property
    def unrolls(self) -> bool:
        """Whether a derivative can go through the steps."""
        return True

    @property
    def adapts(self) -> bool:
        """Whether it finds its own steps on the exact objective, so that only rounding can keep it from a solution."""
        return True

    @property
    def blind_start(self) -> bool:
        """Whether `Report.grad_norm` rests on an untried step until the first update, and so proves nothing."""
        return False

    def at_rounding(self, state: Tree) -> Scalar:
        """Whether all that is left of the residual is explained by rounding, in the units of the data."""
        return False

    def at_minimum(self, state: Tree) -> jax.Array | None:
        """Whether the curvature promises no further gain; None from a solver that has no test of its own.

        It is asked at each check of a run that has neither a `tol` nor a certificate.
        """
        return None

    def rest(self, state: Tree) -> Rest | None:
        """Its own account of its progress; None if that must be read from its reports."""
        return None

    def diagnose(self, report: Report) -> str | None:
        """Why a run that ended at `report` missed its goal, where the solver knows. It is called on the host."""
        return None

    def init(self, x0: Tree) -> Tree:
        raise NotImplementedError

    def resume(self, state: Tree) -> Tree:
        """The state of an earlier `Result`, made fit for this solver, whose objective may hold other numbers."""
        return state

    def step(self, state: Tree, batch: Batch) -> tuple[Tree, Info]:
        """One update."""
        raise NotImplementedError

    def for_block(self, start: Scalar, count: int) -> tuple[Solver, Scalar]:
        """This solver without its rare branches, and whether the `count` steps from `start` take none of them."""
        return self, True

    def report(self, state: Tree) -> Report:
        """The point that the solver would ship now, measured on the whole objective."""
        raise NotImplementedError

    @property
    def report_evaluations(self) -> int:
        """The passes over the objective that a `report` takes."""
        return 0

    def point(self, state: Tree) -> Tree:
        """The `params` of `report`, with no evaluation."""
        return self.report(state).params

    def model_state(self, state: Tree) -> Tree:
        """The state of the user's model, such as BatchNorm's statistics; None where there is none."""
        return None


def default_gaps(now: Report, value0: Scalar) -> tuple[jax.Array, jax.Array]:
    """With `tol` left out: the gap to aim for, and the looser one that counts once the precision allows no more."""
    eps = precision(now.params)
    relative = 4e-6 if eps > 1e-10 else 1e-11
    start = jnp.minimum(jnp.abs(value0), 1)
    floor = eps * (start + 100 * eps * jnp.abs(value0))  # for a minimum near 0
    aim = jnp.maximum(relative * jnp.abs(now.value), floor)
    return aim, 25 * relative * jnp.maximum(jnp.abs(now.value), start / 100)


def gradient_shrink(eps: float) -> float:
    """The factor by which a gradient, or a step against x, has shrunk when a run looks done."""
    return 1e-5 if eps > 1e-10 else 1e-9
