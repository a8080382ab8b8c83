"""`minimize` inside `jit`, `vmap` or `grad`: the whole run as one program, with derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._tree import Node, Scalar, Tree, held_constant, static
from jaxgd.drivers import loop, single
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host.history import check_size
from jaxgd.drivers.job import Block, Job, Moment
from jaxgd.drivers.options import Options
from jaxgd.drivers.result import Result
from jaxgd.drivers.rows import Row, blank_rows, slot, spacing_at, write_row
from jaxgd.drivers.schedule import first_spacing
from jaxgd.drivers.start import Start
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.solvers.base import StoppingState
from jaxgd.solvers.implicit import differentiable, with_derivative
from jaxgd.solvers.optax import has_optax_search
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler


class Length(Node):
    """The length of a run, which is known when it is traced."""

    steps: int = static()
    every: int = static()


def run_traced(compiler: Compiler, options: Options, job: Job, start: Start, earlier: Result | None) -> Result:
    for name in ("checkpoint", "callback"):
        if getattr(options, name) is not None:
            raise ValueError(f"{name} needs an eager call, outside jit, vmap and grad")
    if options.feeder is not None:
        raise ValueError("data can be an iterator only in an eager call, outside jit, vmap and grad; pass arrays")
    job = job.replace(observers=job.observers.replace(has_batch_values=False))
    packed = Packed(job)
    traits = job.solver(job.objective).traits
    steps = traits.budget if options.steps is None else options.steps
    every = options.record_every or spacing_at(steps, first_spacing(job, steps, None))
    row = compiler.describe(Job.outline, packed, start.params, start.model_state).shapes.row
    check_size(row, slot(steps, every) + 1, 1, every)

    beginning = (
        (start.params, start.model_state)
        if earlier is None
        else single.continuation(compiler, packed, earlier, start, row)
    )
    arguments = Length(steps, every), beginning, None if earlier is None else jnp.int32(earlier.steps)
    whole = compiler.inline(_whole_run, packed, *arguments)
    unrolls = not job.goal.to_minimum and traits.unrolls
    if unrolls and not traits.adapts:
        carry, history = whole(packed, *arguments)
    else:
        carry, history = whole.as_constant(packed, *arguments)

        def unrolled() -> tuple[Tree, jax.Array]:
            call = whole.by_forward_mode if has_optax_search(whole.shapes[0].state) else whole
            return call(packed, *arguments)[0].shown.report[:2]

        carry = _with_derivatives(job, carry, unrolled if unrolls else None)

    evaluations = carry.evaluations + jnp.uint32(StoppingState(*jax.lax.stop_gradient(carry.stopping)).evaluations)
    if earlier is not None:
        evaluations += jnp.uint32(earlier.evaluations)
        repeated = 0 if job.goal.to_minimum else 1  # to `tol`, the first row is the start only until a check follows
        history = jax.tree.map(lambda old, new: jnp.concatenate([old, new[repeated:]]), earlier.history, history)
    return single.result_of(job, carry, history, jnp.maximum(carry.last.step, 0), carry.status, evaluations)


def _whole_run(job: Job, length: Length, beginning: tuple[Any, ...], t: jax.Array | None) -> tuple[Carry, Row]:
    """The run from its start, or from step t of an earlier one."""
    carry = job.start(*beginning) if t is None else single.continued(job, *beginning)
    row = jax.eval_shape(job.outline, carry.last.report.params, carry.last.model_state).row
    rows = slot(length.steps, length.every) + 1
    first = jnp.int32(0) if t is None else t
    if not job.goal.to_minimum:
        return _unrolled(job, carry, blank_rows(row, rows), first, length)
    span = loop.Span(first, first + length.steps, 1, Status.OUT_OF_STEPS, length.every, job.goal.spacing)
    return loop.advance(job, carry, blank_rows(row, rows + (t is not None)), span, None)


def _unrolled(job: Job, carry: Carry, rows: Row, first: jax.Array, length: Length) -> tuple[Carry, Row]:
    """The job's steps and checks in scans, since `grad` cannot go back through the `while_loop` of `loop.advance`."""

    @jax.jit  # so that the first check, the last, and those between share one trace
    def check(carry: Carry, rows: Row, done: Scalar) -> tuple[Carry, Row]:
        ending = jnp.where(done == length.steps, Status.FINISHED, RUNNING)
        carry, row = job.check(carry, Moment(first + done, length.every, True, ending))
        return carry, write_row(rows, row, slot(done, length.every))

    def segment(both: tuple[Carry, Row], done: Scalar, total: int) -> tuple[Carry, Row]:
        def block(carry: Carry, offset: Scalar, count: int) -> Carry:
            return job.take_steps(carry, Block(first + done + offset, count, ends_row=offset + count == total), None)

        def steps(carry: Carry) -> Carry:
            return _in_pieces(total, job.block, block, carry)

        carry, rows = both
        carry = (
            steps(carry)
            if carry.best is None
            else jax.lax.cond(carry.status == RUNNING, steps, lambda carry: carry, carry)
        )
        return check(carry, rows, jnp.int32(done + total))

    return _in_pieces(length.steps, length.every, segment, check(carry, rows, jnp.int32(0)))


def _in_pieces(total: int, size: int, body: Callable[[Tree, Scalar, int], Tree], carry: Tree) -> Tree:
    """carry = body(carry, offset, length) over pieces of up to `size`."""
    whole, rest = divmod(total, size)
    if whole:
        carry = jax.lax.fori_loop(0, whole, lambda k, carry: body(carry, jnp.int32(k) * size, size), carry)
    return body(carry, whole * size, rest) if rest else carry


def _with_derivatives(job: Job, carry: Carry, unrolled: Callable[[], Any] | None) -> Carry:
    """Give the run's outputs a minimiser's derivatives if it got there; else the `unrolled` ones, or NaN.

    A line search that has arrived takes any step, however long, so that derivatives through its steps blow up.
    """
    report = carry.shown.report
    solved = carry.status == Status.CONVERGED
    if not job.goal.to_minimum:
        arrived = (
            held_constant(job).solver().has_arrived(carry.state, StoppingState(*carry.stopping), carry.last.report)
        )
        solved = (carry.status == Status.FINISHED) & arrived
    solved &= carry.shown.step == carry.last.step
    implicit = functools.partial(
        differentiable, job.objective_with(carry.shown.model_state), job.method.prox, report.params, report.value
    )
    if unrolled is None:
        params, value = implicit(solved)
    else:
        either = jax.lax.cond(solved, lambda: implicit(True), unrolled)
        params, value = with_derivative(report[:2], either, jnp.ones(()))
    score = with_derivative(carry.shown.score, job.score(params, carry.shown.model_state, value), jnp.ones(()))
    shown = carry.shown._replace(report=report._replace(params=params, value=value), score=score)
    return carry._replace(last=shown) if carry.best is None else carry._replace(best=shown)
