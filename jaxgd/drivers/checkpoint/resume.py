"""A run with a checkpoint: going on from its folder, and saving as it goes.

A checkpoint holds the result as it would be if the run ended there, and beside it the carries from before the closing
check. So a longer run goes on as if the shorter one had never ended.
"""

import time
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers.checkpoint import format1, identity
from jaxgd.drivers.checkpoint.identity import Specimen
from jaxgd.drivers.checkpoint.names import by_name, fitted
from jaxgd.drivers.checkpoint.store import Folder, Save
from jaxgd.drivers.host import runner as runners
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.job import Job, Point, Run
from jaxgd.drivers.result import Result
from jaxgd.drivers.stopping import RUNNING, Status, Watch

FIRST_SAVE_SECONDS = 1.0
COST_SHARE = 1 / 200  # of the run's time, that later saves may take


class Checkpoint:
    """The folder of one run, and what that run is known by."""

    def __init__(self, runner: Runner, specimens: list[Specimen], facts: dict[str, str]) -> None:
        self.runner = runner
        self.specimens = specimens
        self.facts = facts
        self.folder = Folder(runner.options.checkpoint, shared=runner.sharded)
        self.saved_at: int | None = None  # the number of the folder's save
        self.saved_progress: int | None = None  # and how far the run had got by then
        self.due = 0.0

    def drive(self, released_call: format1.Call) -> Result:
        """Go on from the folder if it holds anything, and run to the end."""
        runner = self.runner
        with self.folder.held():
            self.saved_at = self.folder.latest()
            self.counts = identity.counts_over(runner.end, self.specimens[0].params)
            self.behaviour = identity.behaviour(runner.compiler, self.specimens, self.counts)
            if self.saved_at is not None:
                self._go_on_from(self.folder.read(self.saved_at), released_call)
            self.due = time.perf_counter() + FIRST_SAVE_SECONDS
            return runner.drive(self, skip=runner.t)

    def is_due(self) -> bool:
        return time.perf_counter() > self.due

    def save(self, result: Result, carries: list[Run]) -> None:
        progress = self.runner.save_number()
        if progress == self.saved_progress:
            return
        number = progress if self.saved_at is None else max(progress, self.saved_at + 1)
        began = time.perf_counter()
        run = {
            "facts": self.facts,
            "counts": self.counts,
            "behaviour": self.behaviour,
            "step": self.runner.t,
            "every": self.runner.history.every,
            "carries": [carry._replace(state=None, watch=_by_field(carry.watch)) for carry in carries],
            "sweep": self.runner.position(),
            "told": self.runner.options.callback and self.runner.told,
        }
        self.folder.write(number, {"result": result.stored(), "run": run})
        self.saved_at = number
        self.saved_progress = progress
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
        carries = self._filled(saved)
        runner.history.load(saved.history, saved.every)
        if saved.needs_scores:
            carries = _scored_again(runner, carries)
        runner.restore(carries, saved.position)
        if saved.told is not None:
            runner.told = np.array(saved.told)
        self.saved_progress = runner.save_number()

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
        if "grid" not in differing:
            now = self.behaviour
            if run["counts"] != self.counts:
                now = identity.behaviour(self.runner.compiler, self.specimens, run["counts"])
            differing += identity.differences(run["behaviour"], now)

        # A score that has decided nothing may change. The rows that it scored are then left without one.
        decides = self.runner.options.patience is not None or self.runner.prunes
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
        carries = [
            dict(carry._children) | {"state": state} for carry, state in zip(run["carries"], states, strict=True)
        ]
        history = self.runner.table_of(result["history"])
        return format1.Saved(run["step"], run["every"], carries, history, run["sweep"], needs_scores, run.get("told"))

    def _filled(self, saved: format1.Saved) -> list[Run]:
        """The stored carries in this release's form. A field that they lack keeps its first value."""
        carries = []
        stale = []
        for stored, template in zip(saved.carries, self.runner.carries(), strict=True):
            fields = {name: fitted(stored.get(name), getattr(template, name)) for name in Run._fields}
            watch = Watch(*np.moveaxis(np.array(template.watch), -1, 0))
            watch = watch._replace(**{name: stored["watch"][name] for name in Watch._fields if name in stored["watch"]})
            fields["watch"] = np.stack(watch, -1).astype(template.watch.dtype)
            stale.append(fields["state"] is None)
            carries.append(template._replace(**{name: value for name, value in fields.items() if value is not None}))
        if not any(stale):
            return carries
        if any(lanes.first.optimizer is not None for lanes, *_ in self.specimens):
            raise self.folder.refusal("belongs to another run, which differs in the shapes of its optimizer's state")
        return _started_again(self.runner, carries)


def _by_field(watch: Any) -> dict[str, np.ndarray]:
    return Watch(*np.moveaxis(np.array(watch), -1, 0))._asdict()


def _started_again(runner: Runner, carries: list[Run]) -> list[Run]:
    """Carries whose default method, which has changed since they were saved, starts from their parameters.

    It also judges anew a lane that has converged with neither a `tol` nor a certificate.
    """
    points = [(carry.last.report.params, carry.last.model_state) for carry in carries]
    restarted = []
    for carry, fresh in zip(carries, runner.each_lane(runners.start, points), strict=True):
        first = Watch(*np.moveaxis(np.array(carry.watch), -1, 0))
        watch = Watch(*np.moveaxis(np.array(fresh.watch), -1, 0))
        watch = watch._replace(value0=first.value0, grad_norm0=first.grad_norm0, active_at=carry.last.step)
        unproven = np.isin(carry.status, (Status.CONVERGED, Status.STALLED)) & np.isinf(
            np.asarray(carry.last.report.gap)
        )
        status = np.where(unproven & (runner.options.tol is None), RUNNING, carry.status).astype(np.int32)
        restarted.append(
            carry._replace(state=fresh.state, status=status, watch=np.stack(watch, -1).astype(carry.watch.dtype))
        )
    return restarted


def _scores(lanes: Any, point: Point) -> jax.Array:
    def score(job: Job, point: Point) -> jax.Array:
        return job.score_at(point.report.params, point.model_state, point.report.value)

    return lanes.map(score, point)


def _scored_again(runner: Runner, carries: list[Run]) -> list[Run]:
    """Carries whose last points have this run's score."""
    scores = runner.each_lane(_scores, [(carry.last,) for carry in carries])
    return [
        carry._replace(last=carry.last._replace(score=np.where(carry.status == Status.DIVERGED, np.inf, score)))
        for carry, score in zip(carries, scores, strict=True)
    ]
