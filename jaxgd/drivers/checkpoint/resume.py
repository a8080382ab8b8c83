"""A run with a checkpoint: going on from its folder, and saving as it goes.

A checkpoint holds the result as it would be if the run ended there, and beside it the carries from before the closing
check. So a longer run goes on as if the shorter one had never ended.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers import losses, stopping
from jaxgd.drivers.carry import Carry, Snapshot
from jaxgd.drivers.checkpoint import format1, identity
from jaxgd.drivers.checkpoint.identity import Specimen
from jaxgd.drivers.host import devices
from jaxgd.drivers.host import runner as runners
from jaxgd.drivers.host.groups import Group
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.drivers.result import Result
from jaxgd.drivers.start import is_function
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.storage.digests import digest
from jaxgd.storage.folder import Folder, Save
from jaxgd.storage.names import by_name, fitted

FIRST_SAVE_SECONDS = 1.0
COST_SHARE = 1 / 200  # of the run's time, that later saves may take


def report_as_stored(options: Options) -> None:
    """Have a run that resumes a folder fill its history as that folder's did: by reports, or by means over batches."""
    facts = None if options.checkpoint is None else Folder(options.checkpoint).peek_at_facts()
    if facts is None:
        return
    stored = facts.get("report_on", digest(None))
    has_report_on = options.wants_batch_means is False
    if stored == digest(identity.BATCH_MEANS) and not has_report_on:
        options.wants_batch_means = True  # even if its score has been taken away
    elif stored != digest(identity.BATCH_MEANS):
        options.wants_batch_means = False
    is_table = options.feeder is None and not is_function(options.data)
    if has_report_on and options.report_on is None and is_table and stored == digest(options.data):
        options.report_on = options.data  # release 0.2.0 took `report_on=data` for a table like any other


class Checkpoint:
    """The folder of one run, and what that run is known by."""

    def __init__(self, runner: Runner, specimens: list[Specimen], facts: dict[str, str]) -> None:
        self.runner = runner
        self.specimens = specimens
        self.facts = facts
        self.folder = Folder(runner.options.checkpoint, shared=runner.layout.is_sharded)
        self.saved_at: int | None = None  # the number of the folder's save
        self.due = 0.0

    @contextlib.contextmanager
    def resumed(self, released_call: format1.Call) -> Iterator[None]:
        """Hold the folder, and have the runner go on from it if it holds anything."""
        with self.folder.held():
            self.saved_at = self.folder.latest()
            self.counts = identity.counts_over(self.runner.end, self.specimens[0].params)
            self.behaviour = identity.behaviour(self.runner.compiler, self.specimens, self.counts)
            if self.saved_at is not None:
                self._go_on_from(self.folder.read(self.saved_at), released_call)
            self.due = time.perf_counter() + FIRST_SAVE_SECONDS
            yield

    def is_due(self) -> bool:
        return devices.agreed(time.perf_counter() > self.due, self.runner.layout.is_sharded)

    def save(self, result: Result, unended: list[Group]) -> None:
        """Save the result that the run has if it ends here, and the groups with which it goes on."""
        if not self.runner.has_advanced and self.saved_at is not None:
            return
        number = self.runner.t if self.saved_at is None else max(self.runner.t, self.saved_at + 1)
        began = time.perf_counter()
        run = {
            "facts": self.facts,
            "counts": self.counts,
            "behaviour": self.behaviour,
            "step": self.runner.t,
            "every": self.runner.history.every,
            "carries": [_stored(carry) for carry in self.runner.carries(unended)],
            "sweep": self.runner.position,
            "told": self.runner.options.callback and self.runner.history.told,
        }
        self.folder.write(number, {"result": result.stored(), "run": run})
        self.saved_at = number
        self.runner.has_advanced = False
        now = time.perf_counter()
        self.due = now + max((now - began) / COST_SHARE, FIRST_SAVE_SECONDS)

    def _go_on_from(self, save: Save, released_call: format1.Call) -> None:
        runner = self.runner
        if save.format == 1:
            saved = format1.migrate(save, released_call, runner, self.folder.refusal)
        else:
            saved = self._recognised(save.tree())
        if saved.step > runner.end:
            raise self.folder.refusal(f"is already at step {saved.step}, past steps={runner.end}, which counts those")

        runner.t = saved.step
        runner.opens = False
        runner.position = dict(saved.position)
        runner.history.load(saved.history, saved.every)
        runner.history.widen(runner.every(min(runner.t + 1, runner.end)))
        templates = runner.carries()
        carries = _with_logs(runner, saved, self._filled(saved, templates))
        if saved.needs_scores:
            carries = _scored_again(runner, carries)
        runner.groups = runner.layout.restored(jax.tree.map(_placed_like, carries, templates), runner.position)
        if saved.told is not None:
            runner.history.told = np.array(saved.told)
        else:
            for group in runner.groups:
                runner.history.told[np.ix_(*group.places)] = group.carry.last.step

    def _recognised(self, tree: dict[str, Tree]) -> format1.Saved:
        """What a checkpoint of format 2 holds, or a refusal if it is another run's."""
        if "run" not in tree:
            raise self.folder.refusal("holds a saved result, not a run: pass jaxgd.load(folder) as x0 to go on from it")
        run = tree["run"]
        result = tree["result"]
        if ("grid" in run["facts"]) != ("grid" in self.facts):
            raise self.folder.refusal("belongs to another run: one is a sweep, and one is not")
        differing = [name for name, value in run["facts"].items() if self.facts.get(name) != value]
        settings = [name for name in differing if name.startswith("setting of")]
        if settings:  # they change all else
            raise self.folder.refusal(f"was saved under another {settings[0]}")
        if "grid" not in differing and "report_on" not in differing:  # or the figures are not comparable
            now = self.behaviour
            if run["counts"] != self.counts:
                now = identity.behaviour(self.runner.compiler, self.specimens, run["counts"])
            differing += identity.differences(run["behaviour"], now)

        # A score that has decided nothing may change. The rows that it scored are then left without one.
        decides = self.runner.options.patience is not None or self.runner.layout.job.observers.rungs is not None
        needs_scores = "score" in differing and not decides
        if needs_scores:
            differing.remove("score")
            result["history"].pop("score", None)
        states = [family["state"] for family in result["_families"]] if "grid" in self.facts else [result["state"]]
        shapes = [jax.tree.map(np.shape, carry.last.report.params) for carry in self.runner.carries()]
        stored_shapes = [jax.tree.map(np.shape, carry.last.report.params) for carry in run["carries"]]
        if [list(by_name(x).items()) for x in shapes] != [list(by_name(x).items()) for x in stored_shapes]:
            differing.append("shapes of the parameters")
        if differing:
            raise self.folder.refusal(f"belongs to another run, which differs in its {', '.join(differing)}")
        carries = [_fields(carry, state) for carry, state in zip(run["carries"], states, strict=True)]
        history, batch_values = self.runner.layout.from_result((result["history"], result["batch_values"]))
        saved = format1.Saved(run["step"], run["every"], carries, history, run["sweep"], needs_scores, run.get("told"))
        return saved._replace(batch_steps=result["batch_steps"], batch_values=batch_values)

    def _filled(self, saved: format1.Saved, templates: list[Carry]) -> list[Carry]:
        """The stored carries in this release's form. A field that they lack keeps its first value."""
        carries = []
        stale = []
        for stored, template in zip(saved.carries, templates, strict=True):
            fields = {name: fitted(stored.get(name), getattr(template, name)) for name in Carry._fields}
            memory = stopping.on_host(template.stopping)._replace(**stored["stopping"])
            fields["stopping"] = np.stack(memory, -1).astype(template.stopping.dtype)
            stale.append(fields["state"] is None)
            carries.append(template._replace(**{name: value for name, value in fields.items() if value is not None}))
        if not any(stale):
            return carries
        if any(lanes.first.method.optimizer is not None for lanes, *_ in self.specimens):
            raise self.folder.refusal("belongs to another run, which differs in the shapes of its optimizer's state")
        return _started_again(self.runner, carries)


def _stored(carry: Carry) -> Carry:
    """The result holds the solver's state. The stopping state goes by the names of its fields."""
    return carry._replace(state=None, stopping=stopping.on_host(carry.stopping)._asdict())


def _fields(stored: Any, state: Tree) -> dict[str, Tree]:
    """The inverse of `_stored`. Release 0.2.0 called the stopping state "watch"."""
    return {"stopping" if name == "watch" else name: x for name, x in stored._children.items()} | {"state": state}


def _placed_like(x: Any, template: Any) -> Any:
    return devices.beside(x, template) if isinstance(template, jax.Array) else x


def _with_logs(runner: Runner, saved: format1.Saved, carries: list[Carry]) -> list[Carry]:
    """The carries with their means so far."""
    parts = runner.layout.by_family((runner.history.rows_at(runner.t), saved.batch_values))

    def with_log(carry: Carry, stored: dict[str, Tree], part: Tree) -> Carry:
        if carry.log is None:
            return carry
        step = np.where(np.asarray(carry.status) == RUNNING, runner.t, np.asarray(carry.last.step))
        since = step - step % runner.history.every
        last_row, curve = part
        log = losses.resumed(stored.get("log"), carry.log, step, since, last_row, saved.batch_steps, curve)
        return carry._replace(log=log)

    return list(map(with_log, carries, saved.carries, parts, strict=True))


def _started_again(runner: Runner, carries: list[Carry]) -> list[Carry]:
    """Carries whose default method, which has changed since they were saved, starts from their parameters.

    It also judges anew a lane that has converged with neither a `tol` nor a certificate.
    """
    points = [(carry.last.report.params, carry.last.model_state) for carry in carries]
    restarted = []
    for carry, fresh in zip(carries, runner.each_lane(runners.start, points), strict=True):
        first = stopping.on_host(carry.stopping)
        memory = stopping.on_host(fresh.stopping)
        memory = memory._replace(value0=first.value0, grad_norm0=first.grad_norm0, active_at=carry.last.step)
        unproven = np.isin(carry.status, (Status.CONVERGED, Status.STALLED)) & np.isinf(
            np.asarray(carry.last.report.gap)
        )
        status = np.where(unproven & (runner.options.tol is None), RUNNING, carry.status).astype(np.int32)
        restarted.append(
            carry._replace(state=fresh.state, status=status, stopping=np.stack(memory, -1).astype(carry.stopping.dtype))
        )
    return restarted


def _scores(lanes: Any, point: Snapshot) -> jax.Array:
    def score(job: Job, point: Snapshot) -> jax.Array:
        return job.score(point.report.params, point.model_state, point.report.value)

    return lanes.map(score, point)


def _scored_again(runner: Runner, carries: list[Carry]) -> list[Carry]:
    """Carries whose last points have this run's score."""
    scores = runner.each_lane(_scores, [(carry.last,) for carry in carries])
    return [carry._replace(last=carry.last._replace(score=score)) for carry, score in zip(carries, scores, strict=True)]
