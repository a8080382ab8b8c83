"""From a call to a `Job`: one objective, one prox and one solver, and refusal of what cannot be right."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Scalar, Tree
from jaxgd.drivers import method, rows
from jaxgd.drivers.compile import Compiler
from jaxgd.drivers.data import arrays
from jaxgd.drivers.data.sources import Minibatches, Samples, Source, Stream
from jaxgd.drivers.data.streams import Feeder
from jaxgd.drivers.job import Job
from jaxgd.drivers.start import Start, is_function
from jaxgd.drivers.stopping import Goal
from jaxgd.problems import Problem
from jaxgd.solvers.objective import Objective
from jaxgd.tracing.calls import Packed
from jaxgd.tracing.functions import Opaque, Signature, UserFunction, hide, pick

REPORT_BYTES = 2**29  # a report on minibatch data takes all the rows at once, unless their arrays add up to more
PIECE_BYTES = 2**26  # and then it takes pieces of this size


@dataclasses.dataclass
class Options:
    """The keywords that `minimize` and `sweep` share. `minimize` says what each one means."""

    args: Any = ()
    prox: Any = None
    data: Any = None
    batch_size: Any = None
    sampling: str = "uniform"
    steps: Any = None
    tol: Scalar = None
    model_state: Tree = None
    has_aux: bool = False
    score: Callable[..., Any] | None = None
    patience: int | None = None
    callback: Callable[[rows.Row], Any] | None = None
    record: Callable[..., Any] | None = None
    record_every: int | None = None
    report_on: Tree = None
    progress: bool | None = None
    checkpoint: Any = None
    feeder: Feeder | None = dataclasses.field(default=None, init=False)  # reads `data`, where that is an iterator

    @property
    def to_minimum(self) -> bool:
        return self.tol is not None or self.steps is None

    def checked(self, objective: Any, is_scored: bool = False) -> Options:
        """These options with their arrays on the device. `is_scored` says that lanes have a score without `score`."""
        if not callable(objective):
            raise TypeError(f"objective must be a function f(params) or a Problem; got {type(objective).__name__}")
        if not isinstance(self.args, tuple | list):
            raise TypeError(f"args must be a tuple, such as (value,); got {type(self.args).__name__}")
        if isinstance(objective, Problem):
            self._check_for_problem()
        self._check_functions(is_scored)
        self._read_numbers()
        self._read_data()
        return self

    def _check_for_problem(self) -> None:
        if self.args:
            raise ValueError(
                f"args must be empty for a Problem, which holds its own data; got {len(self.args)} of them"
            )
        if self.data is not None:
            raise ValueError("data must be left out for a Problem, which holds its own; batch_size alone draws from it")
        for name in ("model_state", "has_aux", "report_on"):
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise ValueError(f"{name} is for a bare objective: a Problem returns one value, on all its rows")

    def _check_functions(self, is_scored: bool) -> None:
        forms = {
            "prox": "prox(params, step)",
            "record": "record(params) -> dict",
            "score": "score(params) -> number",
            "callback": "callback(row)",
        }
        for name, form in forms.items():
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function {form}; got {getattr(self, name)!r}")
        if self.patience is not None and self.score is None and not is_scored:
            raise ValueError("patience needs a score to watch: pass score=, such as the loss on validation data")
        for name in ("patience", "callback"):
            if getattr(self, name) is not None and self.record_every is None:
                raise ValueError(f"{name} needs record_every, since the default rows depend on the run's length")

    def _read_numbers(self) -> None:
        if self.tol is not None:
            _checks.nonnegative("tol", self.tol)
            if np.ndim(self.tol):
                raise ValueError(f"tol must be one number; got shape {np.shape(self.tol)}")
            self.tol = method.plain(self.tol)
        for name, least in (("record_every", 1), ("patience", 1), ("steps", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, _checks.count(name, getattr(self, name), least, 2**31 - 2))
        if self.sampling not in ("uniform", "epochs"):
            raise ValueError(f'sampling must be "uniform" or "epochs"; got {self.sampling!r}')

    def _read_data(self) -> None:
        def argument(leaf: Any) -> Any:
            return leaf.item() if isinstance(leaf, np.number | np.bool) else arrays.on_device("args", leaf)

        self.args = jax.tree.map(argument, tuple(self.args))
        if self.report_on is not None:
            self.report_on = arrays.table("report_on", self.report_on)
        data = self.data
        streams = isinstance(data, Iterable) and jax.tree_util.all_leaves([data]) and not hasattr(data, "shape")
        if not streams and not is_function(data):
            self.data = None if data is None else arrays.table("data", data)
            return
        if self.to_minimum:
            raise ValueError(
                "data from a function or an iterator needs steps and no tol, since no whole objective can be checked; "
                f"got steps={self.steps}, tol={self.tol}"
            )
        if streams:
            self.feeder = Feeder(data)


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
    job = Job(
        objective=bound,
        optimizer=settled.optimizer,
        prox=settled.prox,
        source=source,
        seed=seed,
        goal=Goal(options.tol, options.to_minimum),
        record=_observer("record", options.record, start, settings),
        score=_observer("score", options.score, start, settings),
        patience=options.patience,
        report_on=options.report_on,
        held_out=settings.held_out,
    )
    if _has_foreign_optimizer(settled.optimizer):
        found = compiler.describe(method.traits, Packed(settled.optimizer), start.params).shapes
        if found.holds_prox:
            method.check_wrapped_proxes(bound.problem, optimizer, options.prox, start.params)
        job = job.replace(searches=found.searches)
    job = _with_schedule(job, start, options)
    if bound.problem is not None:
        return job
    report_bytes = compiler.describe(_forward, Packed(job), start.params, start.model_state).footprint
    return _with_pieces(_with_stretch_bytes(job, report_bytes, options), report_bytes)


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


def takes_key(objective: Callable[..., Any], signature: Signature) -> bool:
    return "key" in signature.keyword_only and "key" not in getattr(objective, "keywords", ())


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
        is_users = not type(f).__module__.startswith("jaxgd.")
        return Objective(hide(problem) if is_users else problem, (), start.view, is_users_problem=is_users, **sizes)

    signature = objective_signature(f, options)
    names = set(settings.for_objective)
    if wants_key := takes_key(f, signature):
        names.add("key")
    if start.model_state is not None:
        if "model_state" not in signature.names and not signature.takes_any:
            raise ValueError("objective must name model_state to be given it: write f(params, batch, *, model_state)")
        names.add("model_state")
    elif "model_state" in signature.required:
        raise ValueError("objective names model_state, and none was given: pass the first one as model_state=")
    function = _user_function(f, names, settings)
    return Objective(function, hide(options.args), start.view, wants_key, bool(options.has_aux), **sizes)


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


def _with_schedule(job: Job, start: Start, options: Options) -> Job:
    """Settle how far apart the checks are, and the blocks of steps between them."""
    solver = job.solver(job.objective.replace(model_state=start.model_state))
    spacing = job.source.steps_worth(solver.check_every)
    on_minibatches = isinstance(job.source, Minibatches)
    segment = (options.record_every or spacing) if on_minibatches else spacing
    block = block_for(segment, job.source.longest_block)
    job = job.replace(goal=job.goal.replace(spacing=spacing), block=block)
    if on_minibatches and options.record_every is None:
        return job.replace(sampled_steps=rows.sampled_steps(spacing, block))
    return job


def block_for(segment: int, longest: int) -> int:
    """The longest block that divides the steps between two checks, unless only very short ones do."""
    longest = min(segment, longest)
    return next((size for size in range(longest, longest // 4, -1) if segment % size == 0), longest)


def _forward(job: Job, params: Tree, model_state: Tree) -> jax.Array:
    return job.bound(model_state).whole(params)


def _with_stretch_bytes(job: Job, report_bytes: int, options: Options) -> Job:
    steps = min(job.goal.spacing, options.record_every or job.goal.spacing)
    share = 1.0  # of a report, that one step is
    if job.objective.batch_size is not None:
        share = job.objective.batch_size / arrays.row_count(job.source.data if job.report_on is None else job.report_on)
    return job.replace(stretch_bytes=int(report_bytes * (1 + steps * share)))


def _with_pieces(job: Job, report_bytes: int) -> Job:
    """Have the reports of a run on minibatches take their rows in pieces, if all at once would be too many."""
    if not isinstance(job.source, Minibatches) and job.report_on is None:
        return job
    table = job.source.data if job.report_on is None else job.report_on
    row_bytes = report_bytes / arrays.row_count(table)
    most_rows = max(arrays.row_count(table), job.objective.rows or 0)
    if row_bytes * most_rows <= REPORT_BYTES:
        return job
    largest_batch = max(size for _, size in job.source.sizes) if isinstance(job.source, Minibatches) else 1
    size = block_for(arrays.row_count(table), max(int(PIECE_BYTES / row_bytes), 1))
    return job.replace(objective=job.objective.replace(piece_rows=max(size, largest_batch)))
