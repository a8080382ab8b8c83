"""One run."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp  # noqa: F401  (the examples use it)
import optax

from jaxgd._internals import under_trace
from jaxgd._tree import Scalar, Tree
from jaxgd.drivers import single, stopping
from jaxgd.drivers.arguments import Settings, resolve
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.checkpoint import resume
from jaxgd.drivers.checkpoint.call import Call, Specimen
from jaxgd.drivers.checkpoint.policy import Checkpoint
from jaxgd.drivers.execute import execute
from jaxgd.drivers.host.runner import drive
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.drivers.result import ConvergenceWarning, Result, divergence
from jaxgd.drivers.rows import Row
from jaxgd.drivers.start import read_seed, read_start
from jaxgd.drivers.stopping import Status
from jaxgd.drivers.traced import run_traced
from jaxgd.prox import ProxFn
from jaxgd.tracing.compile import Compiler


def minimize(
    objective: Callable[..., Any],
    x0: Tree = None,
    optimizer: optax.GradientTransformation | None = None,
    *,
    args: tuple[Any, ...] = (),
    prox: ProxFn | None = None,
    data: Any = None,
    batch_size: int | Mapping[int, int] | None = None,
    sampling: str = "uniform",
    steps: int | None = None,
    tol: Scalar = None,
    seed: Scalar = 0,
    model_state: Tree = None,
    has_aux: bool = False,
    score: Callable[..., Scalar] | None = None,
    patience: int | None = None,
    callback: Callable[[Row], Any] | None = None,
    record: Callable[..., Row] | None = None,
    record_every: int | None = None,
    report_on: Tree = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    throw: bool = True,
) -> Result:
    """Minimise `objective` from `x0`, in compiled code.

    It works inside `jit`, `vmap` and `grad`. A run of fixed `steps` is differentiated through its steps. A run to
    a minimum is differentiated implicitly, in `params`, `value` and `score`, and gives NaN if it did not converge.

    Args:
        objective: a pure function `f(params, *args)`, or with `data` the batch's mean `f(params, batch, *args)`. If
            it names `key`, it gets a fresh one at each step and a fixed one for reports. Or a
            `Problem`, which brings its own data, start and prox.
        x0: a pytree; a function `key -> params`; or an earlier `Result`, whose run then goes on for `steps` more.
        optimizer: any optax transformation. Left out, a method that needs no tuning.
        args: more arguments of the objective. Floats and arrays are traced, so new ones compile nothing.
        prox: the prox of a penalty or a constraint, from `jaxgd.prox`. An optimizer that cannot apply it has the
            penalty differentiated, and refuses a constraint.
        data: a pytree of arrays with rows first; a function `key -> batch`; an iterator of batches; or a
            loader, which is iterated again until `steps`.
        batch_size: rows for each step, or `{first_step: size}` for a growing batch. Left out, all of them.
        sampling: "uniform", with replacement, or "epochs", each row once in each pass.
        steps: alone, the exact number of steps. With `tol`, the most.
        tol: a bound on the certified gap where the problem has one, else on the norm of the gradient (mapping).
            With neither `steps` nor `tol`, the run goes on until the precision allows no further gain.
        seed: an integer. The randomness at step t depends on it and on t alone.
        model_state: a pytree of arrays that the model updates itself, or a function `key -> model_state`. The
            objective takes it by that name, and returns `(value, model_state)`. A `Result` as `x0` brings its own.
        has_aux: whether the objective returns `(value, metrics)`, or with a state `(value, (model_state, metrics))`.
            The metrics are a dict, and join the history.
        score: a function `params -> number` such as a validation loss, for which lower is better. It joins the
            history and the result. Like `record`, it may name `model_state`. A run on batches that has one takes its
            `value` and its metrics as means over those batches, and makes no pass over its training rows.
        patience: the rows without a better score after which the run stops. The result is then its best row.
        callback: a function that the host calls with each row of history. If it returns True, the run stops.
        record: a function `params -> dict` of more columns for the history.
        record_every: steps between rows of the history. By default at most 129 rows, at under a tenth of the cost.
        report_on: the rows on which a run on minibatches is reported. With a `score`, `data` asks for them all.
        progress: whether to show a bar. By default once a run is slow, on a terminal or in a notebook.
        checkpoint: a folder to save in and to go on from, or a `Checkpoint`. `steps` then counts those already saved.
        throw: whether divergence raises `DivergedError`. Under a trace it is only a status.

    >>> result = minimize(lambda x: jnp.sum((x - 1) ** 2), jnp.zeros(2))
    >>> result.status.name, result.params.round(4).tolist()
    ('CONVERGED', [1.0, 1.0])
    """
    is_traced = under_trace()
    seed = read_seed("seed", seed)
    earlier = x0 if isinstance(x0, Result) else None
    if earlier is not None:
        x0 = earlier.params
        model_state = earlier.model_state
        if earlier.state is None:  # as from a checkpoint of format 1
            earlier = None
    options = Options(
        args=args,
        prox=prox,
        data=data,
        batch_size=batch_size,
        sampling=sampling,
        steps=steps,
        tol=tol,
        model_state=model_state,
        has_aux=has_aux,
        score=score,
        patience=patience,
        callback=callback,
        record=record,
        record_every=record_every,
        report_on=report_on,
        progress=progress,
        checkpoint=checkpoint,
    ).checked(objective)
    if earlier is not None and not earlier._has_batch_means:  # its history goes on as it began
        options.wants_batch_means = False
    if not is_traced:
        resume.report_as_stored(options)

    takes_curvature = is_traced or options.to_minimum or optimizer is None
    with Compiler(order=2 if takes_curvature else 1) as compiler:
        start = read_start(objective, x0, model_state, seed, {})
        job = resolve(compiler, objective, optimizer, start, seed, options, Settings())
        if is_traced:
            return run_traced(compiler, options, job, start, earlier)
        runner = single.runner_for(compiler, options, job, start, earlier)
        call = Call(objective, optimizer, options, seed, [Specimen(job, start.params, start.model_state)], earlier)
        result = execute(runner, drive, functools.partial(single.eager_result, job, earlier), call)

        if result.status == Status.DIVERGED and throw:
            was_stored = checkpoint is not None and runner.progress.chunks == 0
            raise divergence(result, single.first_bad_step(runner, result), was_stored)
        if result.status in (Status.OUT_OF_STEPS, Status.STALLED) and options.to_minimum:
            warnings.warn(_shortfall(job, runner.groups[0].carry, result), ConvergenceWarning, stacklevel=2)
    return result


def _shortfall(job: Job, carry: Carry, result: Result) -> str:
    """The warning for a run that missed its goal, with the likeliest cause."""
    now = carry.last.report
    tol = job.goal.tol
    stalled = result.status == Status.STALLED
    residual = f"gap {float(now.gap):.3g}" if math.isfinite(now.gap) else f"grad_norm {float(now.grad_norm):.3g}"
    target = "the default tol" if tol is None else f"tol={tol:g}"
    cause = job.solver().explain(carry.state, stopping.on_host(carry.stopping), now, tol, stalled)
    ending = "stalled" if stalled else "out of steps"
    return f"{ending} after {result.steps} steps at {residual}, short of {target}: {cause}"
