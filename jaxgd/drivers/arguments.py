"""From a call to a `Job`: one objective, one prox and one solver, and refusal of what cannot be right."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxgd import _checks
from jaxgd._internals import under_trace
from jaxgd._tree import Scalar, Tree
from jaxgd._user_code import Opaque, hide, hide_in_users_nodes
from jaxgd.batches import arrays
from jaxgd.batches.sources import Minibatches, Samples, Source, Stream
from jaxgd.drivers import method, schedule
from jaxgd.drivers.job import Job
from jaxgd.drivers.observers import Observers
from jaxgd.drivers.options import Options
from jaxgd.drivers.start import Start, is_function
from jaxgd.drivers.stopping import Goal
from jaxgd.problems import Problem
from jaxgd.solvers.objective import Objective
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.compile import Compiler
from jaxgd.tracing.functions import Signature, UserFunction, pick


@dataclasses.dataclass
class Settings:
    """What a family of a sweep's lanes gives to the user's functions. A single run has none."""

    shared: dict[str, Any] = dataclasses.field(default_factory=dict)  # the values that all the lanes have
    mapped: dict[str, float] = dataclasses.field(default_factory=dict)  # the first lane's values of the others
    for_objective: frozenset[str] = frozenset()
    held_out: Tree = None


def resolve(
    compiler: Compiler, objective: Any, optimizer: Any, start: Start, seed: Scalar, options: Options, settings: Settings
) -> Job:
    """The job of one lane, whose `optimizer` is a transformation or None."""
    source = _source(objective, options)
    bound = _objective(objective, start, source, options, settings)
    method.check_method(bound.problem, optimizer, options.prox, start.params)
    settled = method.wrap_foreign(method.settle(bound.problem, optimizer, options.prox))
    if _has_foreign_optimizer(settled.optimizer):
        found = compiler.describe(method.contents, Packed(settled.optimizer), start.params).shapes
        if found.holds_prox:
            method.check_wrapped_proxes(bound.problem, optimizer, options.prox, start.params)
        settled = settled.replace(searches=found.searches)
    goal = Goal(options.tol, options.to_minimum, options.patience)
    job = Job(bound, settled, source, seed, goal, _observers(bound, source, start, options, settings))
    only_descends = optimizer is None and not job.is_random  # as the default method does, by its line search
    job = job.replace(has_fallback=not only_descends and not under_trace())
    return schedule.planned(compiler, job, start, options)


def _observers(objective: Objective, source: Source, start: Start, options: Options, settings: Settings) -> Observers:
    observers = Observers(
        record=_observer("record", options.record, start, settings),
        score=_observer("score", options.score, start, settings),
        held_out=hide_in_users_nodes(settings.held_out),
        report_on=options.report_on,
        has_batch_values=isinstance(source, Minibatches) and options.record_every is None,
    )
    wants_means = observers.is_scored if options.wants_batch_means is None else options.wants_batch_means
    needs_reports = options.to_minimum or not source.random or objective.problem is not None
    return observers.replace(has_batch_means=wants_means and not needs_reports)


def _has_foreign_optimizer(optimizer: Any) -> bool:
    def is_foreign(node: Any) -> bool:
        return isinstance(node, tuple) and isinstance(getattr(node, "update", None), method.Foreign)

    return any(map(is_foreign, jax.tree.leaves(optimizer, is_leaf=is_foreign)))


def _source(objective: Any, options: Options) -> Source:
    data = options.data
    if options.feeder is not None or is_function(data):
        if options.batch_size is not None:
            raise ValueError(f"batch_size must be left out when data makes its own batches; got {options.batch_size}")
        if options.feeder is None:
            return Samples(UserFunction(Opaque(data)))
        return Stream(jax.tree.map(functools.partial(arrays.on_device, "data"), options.feeder.first))
    if options.batch_size is None:
        if options.report_on is not None:
            raise ValueError("report_on is for a run on minibatches; without batch_size each step takes all the rows")
        return Source(data)
    table = objective.rows if isinstance(objective, Problem) else data
    if table is None:
        raise ValueError(f"batch_size needs data to draw from; got batch_size={options.batch_size} and no data")
    arrays.refuse_sparse("data", (data, options.report_on), "be cut into batches")
    return Minibatches(data, table, _batch_sizes(options.batch_size), options.sampling == "epochs")


def _batch_sizes(batch_size: Any) -> tuple[tuple[int, int], ...]:
    phases = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
    firsts = [_checks.count("a step of batch_size", step) for step in phases]
    sizes = [_checks.count("batch_size", size, 1) for size in phases.values()]
    if 0 not in firsts:
        raise ValueError(f"batch_size must say the size from step 0, as in {{0: 32, 1000: 128}}; got {batch_size}")
    return tuple(sorted(zip(firsts, sizes, strict=True)))


def objective_signature(objective: Callable[..., Any], options: Options) -> Signature:
    return Signature(objective, positional=1 + (options.data is not None) + len(options.args))


def takes_key(signature: Signature) -> bool:
    """A positional `key` with a default of the user's own stays theirs."""
    is_open = "key" in signature.keyword_only or signature.defaults.get("key") is None
    return "key" in signature.unbound and is_open


def _objective(f: Any, start: Start, source: Source, options: Options, settings: Settings) -> Objective:
    table = f.rows if isinstance(f, Problem) else source.data
    has_rows = table is not None and not isinstance(source, Samples | Stream)
    sizes: dict[str, Any] = {
        "rows": arrays.row_count(table) if has_rows else None,
        "batch_size": source.sizes[0][1] if isinstance(source, Minibatches) else None,
        "settings": settings.mapped,
    }
    if isinstance(f, Problem):
        keywords = pick(settings.shared | settings.mapped, f.keywords)
        problem = f.with_keywords(**keywords) if keywords else f
        return Objective(hide_in_users_nodes(problem), (), start.view, **sizes)

    signature = objective_signature(f, options)
    names = set(settings.for_objective)
    if wants_key := takes_key(signature):
        names.add("key")
    if start.model_state is not None:
        if "model_state" not in signature.names and not signature.takes_any:
            raise ValueError("objective must name model_state to be given it: write f(params, batch, *, model_state)")
        names.add("model_state")
    elif "model_state" in signature.required:
        raise ValueError("objective names model_state, and none was given: pass the first one as model_state=")
    function = _user_function(f, names, settings)
    has_state = start.model_state is not None
    return Objective(function, hide(options.args), start.view, wants_key, bool(options.has_aux), has_state, **sizes)


def _observer(name: str, f: Callable[..., Any] | None, start: Start, settings: Settings) -> UserFunction | None:
    """`score` or `record`. It gets the settings that it names without a default."""
    if f is None:
        return None
    signature = Signature(f, positional=1)
    offered = {"model_state": start.model_state, "held_out": settings.held_out if name == "score" else None}
    names = {each for each in signature.names if offered.get(each) is not None}
    names |= set(signature.required) & (settings.shared.keys() | settings.mapped.keys())
    if missing := [each for each in signature.required if each not in names]:
        raise ValueError(
            f"{name} names {missing[0]!r}, which this run does not have. It may name model_state, a sweep's settings "
            "and, if it is the score of a sweep with folds, held_out"
        )
    return _user_function(f, names, settings)


def _user_function(f: Callable[..., Any], names: set[str], settings: Settings) -> UserFunction:
    return UserFunction(Opaque(f), hide(pick(settings.shared, sorted(names)), floats=True), frozenset(names))
