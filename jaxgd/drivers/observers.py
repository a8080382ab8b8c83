"""What a call asked to see of its run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._tree import Node, Scalar, Tree, real_dtype, static
from jaxgd.drivers.rows import Row, join_columns
from jaxgd.solvers.base import Batch
from jaxgd.solvers.objective import Objective


class Observers(Node):
    record: Callable[..., Row] | None = None
    score: Callable[..., Scalar] | None = None
    held_out: Tree = None  # a fold's own rows; for a Problem with no `score`, the Problem on them
    report_on: Tree = None
    rungs: Any = None  # the steps at which a sweep ranks its lanes
    has_batch_means: bool = static(default=False)  # whether the history has means over the batches, and no reports
    has_batch_values: bool = static(default=False)

    @property
    def is_scored(self) -> bool:
        return self.score is not None or self.held_out is not None

    def score_at(self, objective: Objective, params: Tree, value: Callable[[], Scalar]) -> jax.Array:
        """The user's score; else the loss on a fold's own rows; else the objective's `value()`."""
        if self.score is not None:
            score = self.score(objective.view(params), held_out=self.held_out, **objective.keywords())
            if not jax.tree_util.all_leaves([score]) or jnp.shape(score):
                raise ValueError(f"score must return one number; got shape {jax.tree.map(jnp.shape, score)}")
        elif self.held_out is None:
            score = value()
        elif objective.problem is not None:
            score = self.held_out.loss_term(params)
        else:
            score = objective.smooth(params, Batch(self.held_out))
        return jnp.asarray(score).astype(real_dtype(params))

    def columns(self, objective: Objective, params: Tree, own: Row, score: Scalar, metrics: Row) -> Row:
        """A row of history: jaxgd's `own` columns, and those that the call asked for."""
        scored = {"score": score} if self.is_scored else {}
        row = join_columns(own | scored, metrics, "the objective's metrics must be")
        if self.record is None:
            return row
        recorded = self.record(objective.view(params), **objective.keywords())
        others = {name: column for name, column in row.items() if name not in scored}  # it may give its own score
        return row | join_columns(others, recorded, "record must return")
