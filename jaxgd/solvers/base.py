"""All that the loop knows of a method."""

from typing import NamedTuple

import jax
import numpy as np

from jaxgd._tree import Node, Scalar, Tree


class Batch(NamedTuple):
    """What one step sees."""

    data: Tree = None  # None where there is no data, and for all the rows of a Problem
    key: jax.Array | None = None  # for an objective that names `key`
    step: Scalar = 0  # the number of steps before this one


class Info(NamedTuple):
    """What a step says of itself. Only a method that can run on batches says more than its evaluations."""

    evaluations: Scalar  # the values, gradients and Hessian-vector products that it took
    loss: Scalar = None  # on its batch, penalty included
    metrics: dict[str, Tree] | None = None
    grad: Tree = None


class Report(NamedTuple):
    """The point that a solver would ship, measured on all the data."""

    params: Tree
    value: jax.Array  # the whole objective, penalty included
    grad_norm: jax.Array  # with a prox, the norm of the gradient mapping
    gap: jax.Array  # a proven upper bound on value - minimum; inf where there is none


class StoppingState(NamedTuple):
    """What the stopping tests remember from check to check. Each field is a real scalar."""

    value0: Scalar  # inf until the first check
    grad_norm0: Scalar
    feasible_value0: Scalar  # the value at this call's start, projected under a constraint; -inf if that is value0
    best_value: Scalar = np.inf
    best_residual: Scalar = np.inf
    active_at: Scalar = 0  # the last step at which the run made progress, or the iterate still moved
    largest_x: Scalar = 0  # over all checks
    examine_at: Scalar = 0  # the first step at which the curvature may be examined again
    gain: Scalar = np.inf  # the decrease that it predicted when it last was
    evaluations: Scalar = 0  # that examining has taken
    obstacle: Scalar = 0  # that the last verdict named,
    culprit: Scalar = 0  # and the variable that it concerns


class Check(NamedTuple):
    """A look at a run that seeks a minimum."""

    step: Scalar
    before: Report  # at the check before this one
    now: Report
    is_decisive: Scalar  # False for a check that only fills the history, and so must not change the run
    is_last: Scalar  # whether the steps have run out
    tol: Scalar  # None for the default
    spacing: Scalar  # the steps between the first checks


class Finding(NamedTuple):
    """What a solver makes of a check."""

    converged: Scalar
    stalled: Scalar
    state: Tree = None  # to go on from, if examining may find a better one


class Traits(NamedTuple):
    """What a run must know of a method before it starts."""

    check_every: int = 1  # the steps on all the data that are worth one report
    budget: int = 100_000  # the most steps of a run to a minimum that names no `steps`
    report_evaluations: int = 1  # the passes over the objective that a report takes
    unrolls: bool = True  # whether a derivative can go through the steps
    adapts: bool = True  # whether it finds its own steps on the exact objective, so that only rounding can stop it


class Solver(Node):
    """A method bound to an objective. Its state is a pytree of arrays whose shapes and dtypes never change."""

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    def init(self, x0: Tree, model_state: Tree) -> Tree:
        raise NotImplementedError

    def resume(self, state: Tree) -> Tree:
        """The state of an earlier `Result`, made fit for this solver, whose objective may hold other numbers."""
        raise NotImplementedError

    def step(self, state: Tree, batch: Batch) -> tuple[Tree, Info]:
        """One update."""
        raise NotImplementedError

    def for_block(self, start: Scalar, count: int) -> tuple[Solver, Scalar]:
        """This solver without its rare branches, and whether the `count` steps from `start` take none of them."""
        return self, True

    def point(self, state: Tree) -> tuple[Tree, Tree]:
        """The parameters that it would ship now, and the model's state, such as BatchNorm's statistics."""
        return state.params, None

    def report(self, state: Tree) -> Report:
        """Those parameters, measured on the whole objective."""
        raise NotImplementedError

    def examine(self, state: Tree, memory: StoppingState, check: Check) -> tuple[StoppingState, Finding]:
        """Whether a run to a minimum has got there, or can get no further. A run of fixed steps never asks."""
        raise NotImplementedError

    def has_arrived(self, state: Tree, memory: StoppingState, now: Report) -> jax.Array:
        """Whether a run of fixed steps has reached a minimiser, and so may take the minimiser's derivative."""
        raise NotImplementedError

    def explain(self, state: Tree, memory: StoppingState, now: Report, tol: Scalar, stalled: bool) -> str:
        """The likeliest reason why a run missed its goal, and what to do. It is called on the host."""
        raise NotImplementedError
