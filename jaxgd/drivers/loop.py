"""The one loop: blocks of steps, and now and then a check or a copy of the state. It knows no method and no host.

`lanes` is one `Job`, or a sweep's group of them. Either has `map(f, *trees)`, which applies f to each lane.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._internals import with_vmap_rule
from jaxgd._tree import Scalar, Tree, where
from jaxgd.drivers import fallback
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

    def steps_from(self, t: jax.Array, *periods: Scalar) -> jax.Array:
        """The steps to the next check, row or multiple of one of the `periods`, or to the stop."""
        periods = *periods, spacing_at(t + 1, self.spacing), self.every
        return functools.reduce(jnp.minimum, [period - remainder(t, period) for period in periods], self.stop - t)


def advance(lanes: Any, carry: Carry, rows: Row, span: Span, fetched: Tree) -> tuple[Carry, Row]:
    """Run the span, or until every lane has ended. `rows` has room for its history, from the slot of `span.t` on."""

    def goes_on(state: tuple[Any, ...]) -> jax.Array:
        t, is_check_next, carry, _ = state
        has_work = is_check_next | (t < span.stop) | jnp.any(fallback.is_due(carry))
        return in_any_lane(jnp.any(carry.status == RUNNING)) & has_work

    def turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
        t, is_check_next, carry, rows = state
        block_choice, block_count, blocks = _next_block(lanes, span, t, fetched)
        is_copy_next = jnp.any(fallback.is_due(carry))
        choice = jnp.where(is_check_next, 0, jnp.where(is_copy_next, 1, 2 + block_choice))
        count = jnp.where(is_check_next | is_copy_next, 0, block_count)
        ways = [functools.partial(_check, lanes, span, t), functools.partial(_copy_state, lanes), *blocks]
        carry, rows = jax.lax.switch(choice, ways, carry, rows)
        needs_check = span.needs_check(t + count) | _checks_for_fallback(lanes.first, t + count)
        return t + count, (count > 0) & needs_check, carry, rows

    starts_with_check = (span.opens > 0) | ((span.t == span.stop) & (span.ending != RUNNING))
    return jax.lax.while_loop(goes_on, turn, (span.t, starts_with_check, carry, rows))[2:]


def _checks_for_fallback(job: Job, t: jax.Array) -> Scalar:
    """On all the rows the steps log no loss. So a check takes the place of a look, however rare the others are."""
    if job.source.random or not job.has_fallback:
        return False
    blocks = 1 if jax.default_backend() == "cpu" else max(fallback.MOST_APART // job.block, 1)
    return remainder(t, blocks * job.block) == 0


def _check(lanes: Any, span: Span, t: jax.Array, carry: Carry, rows: Row) -> tuple[Carry, Row]:
    moment = Moment(t, span.every, span.is_scheduled(t), jnp.where(t == span.stop, span.ending, RUNNING))
    carry, row = lanes.map(lambda job, carry: job.check(carry, moment), carry, in_turns=True)
    index = slot(t, span.every) - slot(span.t, span.every)
    return carry, lanes.map(lambda _, rows, row: write_row(rows, row, index), rows, row)


def _copy_state(lanes: Any, carry: Carry, rows: Row) -> tuple[Carry, Row]:
    if carry.fallback is None:
        return carry, rows
    copy, look = lanes.map(lambda job, carry: fallback.renewed(job.solver(job.objective), carry), carry)
    return carry._replace(fallback=copy, look=look), rows


def _next_block(lanes: Any, span: Span, t: jax.Array, fetched: Tree) -> tuple[Scalar, Scalar, list[Any]]:
    """Which way to take the steps from t, how many it takes, and the ways.

    An accelerator waits for the host in each turn of a loop of unknown length. So it takes a whole block, or one step.
    """
    job: Job = lanes.first
    on_cpu = jax.default_backend() == "cpu"
    look_every = _early_spacing(t, job.first_look) if on_cpu and job.source.random else job.block
    count = span.steps_from(t, job.block, look_every)

    def way(count: Scalar, is_plain: bool) -> Any:
        is_complete = remainder(t + count, job.block) == 0
        ends_row = remainder(t + count, span.every) == 0
        is_looked_at = is_complete | (remainder(t + count, look_every) == 0)
        block = Block(t, count, remainder(t, job.block), is_complete, ends_row, is_looked_at)

        def lane(job: Job, carry: Carry) -> Carry:
            return _if_mapped_where(carry.status == RUNNING, job.take_steps(carry, block, fetched, is_plain), carry)

        def take(carry: Carry, rows: Row) -> tuple[Carry, Row]:
            moved = lanes.map(lane, carry._replace(last=None, stopping=None, best=None, fallback=None))
            untouched = {name: getattr(carry, name) for name in ("last", "stopping", "best", "fallback")}
            return moved._replace(**untouched), rows

        return take

    if job.block == 1:
        return 0, 1, [way(1, False)]
    solver = job.solver(job.objective)
    plain, is_plain = solver.for_block(t, job.block)
    if not on_cpu:
        is_whole = (count == job.block) & is_plain
        return jnp.int32(is_whole), jnp.where(is_whole, count, 1), [way(1, False), way(job.block, True)]
    if plain is solver:
        return 0, count, [way(count, False)]
    return jnp.int32(is_plain), count, [way(count, False), way(count, True)]


def _early_spacing(t: jax.Array, least: int) -> jax.Array:
    """A power of two of at most t / 2: a run that diverges within its first block still keeps most of its steps."""
    return jnp.maximum(2**30 >> jax.lax.clz(t), least)


def _select(size: int, are_mapped: Any, *arguments: Tree) -> tuple[Tree, Tree]:
    def spread(x: jax.Array, is_mapped: bool) -> jax.Array:
        return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

    chosen = jax.vmap(where)(*jax.tree.map(spread, arguments, tuple(are_mapped)))
    return chosen, jax.tree.map(lambda _: True, chosen)


# `where(applies, new, old)` under `vmap`. A lane by itself takes only the turns that apply to it, so there it is `new`.
_if_mapped_where = with_vmap_rule(lambda applies, new, old: new, _select)
