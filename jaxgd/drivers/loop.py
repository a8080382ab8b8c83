"""The one loop: blocks of steps, and now and then a check. It knows no method, no problem and no host.

`lanes` is one `Job`, or a sweep's group of them. Either has `map(f, *trees)`, which applies f to each lane.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._internals import with_vmap_rule
from jaxgd._tree import Scalar, Tree, where
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.job import Block, Job, Moment
from jaxgd.drivers.rows import Row, remainder, slot, spacing_at, write_row
from jaxgd.drivers.stopping import RUNNING
from jaxgd.solvers.control import in_any_lane


class Span(NamedTuple):
    """The part of a run that one call of the loop covers."""

    t: Scalar  # It starts after this many steps,
    stop: Scalar  # and stops after this many.
    opens: Scalar  # Whether step t itself still needs its check.
    ending: Scalar  # The status that a last check gives the lanes at `stop`; RUNNING for no such check.
    every: Scalar  # A row of history is due at each multiple of this,
    spacing: Scalar  # and the first checks are this far apart.

    def is_scheduled(self, t: jax.Array) -> jax.Array:
        return (remainder(t, spacing_at(t, self.spacing)) == 0) | ((t == self.t) & (self.opens > 0))

    def needs_check(self, t: jax.Array) -> jax.Array:
        return self.is_scheduled(t) | (remainder(t, self.every) == 0) | ((t == self.stop) & (self.ending != RUNNING))

    def steps_from(self, t: jax.Array, block: int) -> jax.Array:
        """The steps to the next end of a block, check or row, or to the stop."""
        periods = block, spacing_at(t + 1, self.spacing), self.every
        return functools.reduce(jnp.minimum, [period - remainder(t, period) for period in periods], self.stop - t)


def advance(lanes: Any, carry: Carry, rows: Row, span: Span, fetched: Tree) -> tuple[Carry, Row]:
    """Run the span, or until every lane has ended. `rows` has room for its history, from the slot of `span.t` on."""

    def goes_on(state: tuple[Any, ...]) -> jax.Array:
        t, is_check_next, carry, _ = state
        return in_any_lane(jnp.any(carry.status == RUNNING)) & (is_check_next | (t < span.stop))

    def turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
        t, is_check_next, carry, rows = state
        choice, count, blocks = _next_block(lanes, span, t, fetched)
        check = functools.partial(_check, lanes, span, t)
        carry, rows = jax.lax.switch(jnp.where(is_check_next, 0, 1 + choice), [check, *blocks], carry, rows)
        t = jnp.where(is_check_next, t, t + count)
        return t, ~is_check_next & span.needs_check(t), carry, rows

    starts_with_check = (span.opens > 0) | ((span.t == span.stop) & (span.ending != RUNNING))
    return jax.lax.while_loop(goes_on, turn, (span.t, starts_with_check, carry, rows))[2:]


def _check(lanes: Any, span: Span, t: jax.Array, carry: Carry, rows: Row) -> tuple[Carry, Row]:
    moment = Moment(t, span.every, span.is_scheduled(t), jnp.where(t == span.stop, span.ending, RUNNING))
    carry, row = lanes.map(lambda job, carry: job.check(carry, moment), carry, in_turns=True)
    index = slot(t, span.every) - slot(span.t, span.every)
    return carry, lanes.map(lambda _, rows, row: write_row(rows, row, index), rows, row)


def _next_block(lanes: Any, span: Span, t: jax.Array, fetched: Tree) -> tuple[Scalar, Scalar, list[Any]]:
    """Which way to take the steps from t, how many it takes, and the ways.

    An accelerator waits for the host in each turn of a loop of unknown length. So it takes a whole block, or one step.
    """
    job: Job = lanes.first
    count = span.steps_from(t, job.block)

    def way(count: Scalar, is_plain: bool) -> Any:
        is_complete = remainder(t + count, job.block) == 0
        ends_row = remainder(t + count, span.every) == 0
        block = Block(t, count, remainder(t, job.block), is_complete, ends_row)

        def lane(job: Job, carry: Carry) -> Carry:
            return _if_running(carry.status == RUNNING, job.take_steps(carry, block, fetched, is_plain), carry)

        def take(carry: Carry, rows: Row) -> tuple[Carry, Row]:
            moved = lanes.map(lane, carry._replace(last=None, stopping=None, best=None))  # those are the checks' own
            return moved._replace(last=carry.last, stopping=carry.stopping, best=carry.best), rows

        return take

    if job.block == 1:
        return 0, 1, [way(1, False)]
    solver = job.solver(job.objective)
    plain, is_plain = solver.for_block(t, job.block)
    if jax.default_backend() != "cpu":
        is_whole = (count == job.block) & is_plain
        return jnp.int32(is_whole), jnp.where(is_whole, count, 1), [way(1, False), way(job.block, True)]
    if plain is solver:
        return 0, count, [way(count, False)]
    return jnp.int32(is_plain), count, [way(count, False), way(count, True)]


def _keep_ended_lanes(size: int, are_mapped: Any, *arguments: Tree) -> tuple[Carry, Carry]:
    def spread(x: jax.Array, is_mapped: bool) -> jax.Array:
        return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

    chosen = jax.vmap(where)(*jax.tree.map(spread, arguments, tuple(are_mapped)))
    return chosen, jax.tree.map(lambda _: True, chosen)


# The new carry of a lane that is running, and the old one of any other. Only under `vmap` does the loop outlast a lane.
_if_running = with_vmap_rule(lambda is_running, new, old: new, _keep_ended_lanes)
