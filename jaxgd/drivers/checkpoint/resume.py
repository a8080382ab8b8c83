"""Going on from a checkpoint."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers import losses, stopping
from jaxgd.drivers.carry import Carry, Fallback, Snapshot
from jaxgd.drivers.checkpoint import stopped
from jaxgd.drivers.checkpoint.call import Call
from jaxgd.drivers.checkpoint.identity import Identity
from jaxgd.drivers.checkpoint.released import format1, format2
from jaxgd.drivers.checkpoint.saved_run import AnotherRunError, SavedRun, from_tree
from jaxgd.drivers.host import devices
from jaxgd.drivers.host import runner as runners
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.job import Job
from jaxgd.drivers.options import Options
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.solvers.default import DefaultState
from jaxgd.storage.folder import Folder
from jaxgd.storage.names import carried_over, fitted
from jaxgd.storage.saves import Save


def report_as_stored(options: Options) -> None:
    """Have a run that resumes a folder fill its history as that folder's did: by reports, or by means over batches."""
    if options.checkpoint is None:
        return
    folder = Folder(options.checkpoint)
    with contextlib.suppress(ValueError):  # it comes again when the folder is read
        if (latest := folder.latest()) is None:
            return
        about = folder.about(latest)
        reports = about.get("reports", {}) if about["format"] > 2 else format2.reports(about, options)
        has_report_on = options.wants_batch_means is False
        options.wants_batch_means = reports.get("batch_means", False) and not has_report_on
        if has_report_on and options.report_on is None and reports.get("on_data"):
            options.report_on = options.data  # release 0.2.0 took `report_on=data` for a table like any other


def reports(call: Call) -> dict[str, bool]:
    """What `report_as_stored` must find in a save."""
    on_data = call.options.report_on is not None and call.options.report_on is call.options.data
    return {"batch_means": call.job.observers.has_batch_means, "on_data": on_data}


def go_on_from(folder: Folder, save: Save, runner: Runner, identity: Identity) -> None:
    """Put the runner where the saved run stood, or refuse the folder."""
    if "run" not in save.about.get("tree", ["run"]):
        raise folder.refusal("holds a saved result, not a run: pass jaxgd.load(folder) as x0 to go on from it")
    was_sweep = format1.is_sweep(save) if save.format == 1 else "_families" in save.tree()["result"]
    if was_sweep != (identity.call.space is not None):
        raise folder.refusal("belongs to another run: one is a sweep, and one is not")
    if identity.call.earlier is not None and not save.about.get("has_earlier"):
        raise folder.refusal("holds a run that did not start from this Result x0: pass that run's own x0 to resume it")
    try:
        saved = _recognised(save, runner, identity)
        if saved.step > runner.end:
            raise folder.refusal(f"is already at step {saved.step}, past steps={runner.end}, which counts those")
        runner.go_to(saved.step, saved.history, saved.every, saved.position)
        templates = runner.carries()
        carries = _with_logs(runner, saved, _filled(runner, saved, templates))
        carries = [_with_fallback(runner, *pair) for pair in zip(carries, saved.carries, strict=True)]
    except AnotherRunError as error:
        raise folder.refusal(str(error)) from None
    if saved.needs_scores:
        carries = _scored_again(runner, carries)
    runner.restore(jax.tree.map(_placed_like, carries, templates), saved.told)
    if runner.options.callback is None:
        stopped.take_up(runner, folder.refusal)


def _recognised(save: Save, runner: Runner, identity: Identity) -> SavedRun:
    if save.format == 1:
        return format1.migrate(save, identity.call, runner)
    if save.format == 2:
        return format2.migrate(save, identity.call, runner)
    return from_tree(save.tree(), identity.differences(save.about["identity"]), runner)


def _filled(runner: Runner, saved: SavedRun, templates: list[Carry]) -> list[Carry]:
    """The stored carries in this release's form. A field that they lack keeps its first value."""
    carries = []
    stale = []
    for stored, template in zip(saved.carries, templates, strict=True):
        fields = {name: fitted(stored.get(name), getattr(template, name)) for name in Carry._fields}
        memory = stopping.on_host(template.stopping)._replace(**stored["stopping"])
        fields["stopping"] = np.stack(memory, -1).astype(template.stopping.dtype)
        if fields["state"] is None and isinstance(template.state, DefaultState):
            fields["state"] = carried_over(stored["state"], template.state)
        stale.append(fields["state"] is None)
        carries.append(template._replace(**{name: value for name, value in fields.items() if value is not None}))
    if not any(stale):
        return carries
    if any(group.lanes and group.lanes.job.first.method.optimizer is not None for group in runner.groups):
        raise AnotherRunError({"shapes of the optimizer's state": []})
    return _started_again(runner, carries)


def _placed_like(x: Any, template: Any) -> Any:
    return devices.beside(x, template) if isinstance(template, jax.Array) else x


def _steps_of(runner: Runner, carry: Carry) -> np.ndarray:
    """The step at which each lane stands."""
    return np.where(np.asarray(carry.status) == RUNNING, runner.t, np.asarray(carry.last.step)).astype(np.int32)


def _with_fallback(runner: Runner, carry: Carry, stored: dict[str, Tree]) -> Carry:
    """A save that holds no copy of a lane's state leaves that to be the state itself."""
    if carry.fallback is None or stored.get("fallback") is not None:
        return carry
    return carry._replace(fallback=Fallback(_steps_of(runner, carry), jax.tree.map(np.array, carry.state)))


def _with_logs(runner: Runner, saved: SavedRun, carries: list[Carry]) -> list[Carry]:
    """The carries with their means so far."""
    parts = runner.layout.by_family((runner.history.rows_at(runner.t), saved.batch_values))

    def with_log(carry: Carry, stored: dict[str, Tree], part: Tree) -> Carry:
        if carry.log is None:
            return carry
        step = _steps_of(runner, carry)
        since = runner.history.row_before(step)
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
