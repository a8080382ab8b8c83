"""How a job's work is cut up: its checks, its blocks of steps, and the pieces of a report. No clock has a say."""

import math

import jax

from jaxgd._tree import Tree
from jaxgd.batches.arrays import row_count, size_in_bytes
from jaxgd.batches.sources import Minibatches, Stream
from jaxgd.drivers import losses, rows
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.drivers.start import Start
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler

REPORT_BYTES = 2**29  # a report on minibatch data takes all the rows at once, unless their arrays add up to more
PIECE_BYTES = 2**26  # and then it takes pieces of this size
SCORE_SHARE = 1 / 10  # of a run's work, that its default rows may take
LEAST_SPACING = 64  # steps between default rows: the check around even a free score costs a step or two
ROWS_SUFFICE = 8  # checks: rows of history that are no further apart can stand in for them
LOG_BYTES = 2**20  # of the metrics that a block holds until it adds them up
BLOCK_WORK = 2**30  # operations in a block's forward passes, about a chunk's worth: a diverged run loses no more
CHEAP_WORK = 2**20  # of a forward pass. Above it, early looks for a blow-up would cost a short run a tenth more.
LONGEST_ROW = 1024  # steps, that an accelerator takes as one block


def planned(compiler: Compiler, job: Job, start: Start, options: Options) -> Job:
    """The job with its spacing of checks, its block and its pieces."""
    spacing = job.source.steps_worth(job.solver(job.objective).traits.check_every)
    longest = job.source.longest_block
    if job.objective.problem is not None:
        return _with_blocks(job, spacing, longest, options)
    packed = Packed(job)
    forward = compiler.describe(_forward, packed, start.params, start.model_state)
    if job.has_fallback and jax.default_backend() == "cpu":
        batch_work = forward.work * (1 if job.observers.has_batch_means else _share_of_batch(job))
        longest = min(longest, max(2 ** int(math.log2(BLOCK_WORK / max(batch_work, 1))), LEAST_SPACING))
        if batch_work > CHEAP_WORK:
            job = job.replace(first_look=LEAST_SPACING)
    if job.observers.has_batch_means:
        gradient = compiler.describe(_gradient, packed, start.params, start.model_state)
        row = compiler.describe(_observations, packed, start.params, start.model_state)
        steps = max(row.work / max(gradient.work, 1) / SCORE_SHARE, LEAST_SPACING)
        spacing = 2 ** min(math.ceil(math.log2(steps)), 30)
        longest = min(longest, max(LOG_BYTES // size_in_bytes(gradient.shapes[0]), 1))
    return _with_pieces(_with_blocks(job, spacing, longest, options), forward.footprint)


def _share_of_batch(job: Job) -> float:
    """Of the rows of a report."""
    rows = job.objective.rows if job.observers.report_on is None else row_count(job.observers.report_on)
    return job.objective.batch_size / rows if job.objective.batch_size and rows else 1


def _forward(job: Job, params: Tree, model_state: Tree) -> jax.Array:
    return job.objective_with(model_state).whole(params)


def _gradient(job: Job, params: Tree, model_state: Tree) -> Tree:
    objective = job.objective_with(model_state)
    outputs, grad = objective.step_on(params, objective.reporting)
    return (outputs.value, outputs.metrics), grad


def _observations(job: Job, params: Tree, model_state: Tree) -> Tree:
    objective = job.objective.replace(model_state=model_state)
    return job.observers.columns(objective, params, {}, job.score(params, model_state, 0.0), {})


def _with_blocks(job: Job, spacing: int, longest: int, options: Options) -> Job:
    """Blocks end where the rows and the checks are, so that an accelerator can take them whole."""
    on_cpu = jax.default_backend() == "cpu"
    has_means = job.observers.has_batch_means
    every = options.record_every
    if every is None or options.to_minimum:  # the checks for a goal never depend on how the run is recorded
        first = rows.spacing_of_means(spacing, options.steps) if has_means and not on_cpu else spacing
        unit = math.gcd(first, losses.EDGES[1]) if longest >= losses.EDGES[1] else 1  # its losses then add up sooner
        block = unit * longest_divisor(first // unit, longest // unit)
    elif has_means or every <= ROWS_SUFFICE * spacing:
        spacing = every
        may_stretch = not on_cpu and longest == job.source.longest_block and not isinstance(job.source, Stream)
        block = longest_divisor(every, LONGEST_ROW if may_stretch else longest)
    else:
        block = longest_divisor(every, min(spacing, longest))
        spacing += -spacing % block
    if on_cpu and spacing > 1 and not isinstance(job.source, Minibatches):  # there a short turn wastes no drawn rows
        block = longest
    return job.replace(goal=job.goal.replace(spacing=spacing), block=block)


def longest_divisor(number: int, most: int) -> int:
    """The largest divisor of `number` up to `most`; or `most` itself, if there are only very small ones."""
    most = min(number, most)
    return next((size for size in range(most, most // 4, -1) if number % size == 0), most)


def first_spacing(job: Job, steps: int, record_every: int | None) -> int:
    """The steps between the first checks of a run that ends after so many."""
    if job.observers.has_batch_means and record_every is None:
        return rows.spacing_of_means(job.goal.spacing, steps)
    return job.goal.spacing


def _with_pieces(job: Job, forward_bytes: int) -> Job:
    """Have the passes of a run on minibatches take their rows in pieces, if all at once would be too many."""
    source, report_on = job.source, job.observers.report_on
    if not isinstance(source, Minibatches) and report_on is None:
        return job
    sizes = [size for _, size in source.sizes] if isinstance(source, Minibatches) else [1]
    table_rows = row_count(source.data if report_on is None else report_on)
    row_bytes = forward_bytes / (sizes[0] if job.observers.has_batch_means else table_rows)
    if row_bytes * max(table_rows, job.objective.rows or 0) <= REPORT_BYTES:
        return job
    piece_rows = longest_divisor(table_rows, max(int(PIECE_BYTES / row_bytes), 1))
    return job.replace(objective=job.objective.replace(piece_rows=max(piece_rows, *sizes)))
