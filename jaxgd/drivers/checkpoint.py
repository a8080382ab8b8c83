"""Saving a run in a folder, and going on from it. orbax owns the files, and makes each save atomic.

A save is the orbax step `step_<t>`, with two items. `about` is JSON: the format's version, the digests of the run's
inputs, the shape of each array, and digests of the arrays and of itself. `arrays` holds the leaves of the carry and of
the history, by number.
"""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers import devices, identity
from jaxgd.drivers.history import History
from jaxgd.drivers.inputs import Plan
from jaxgd.drivers.job import Job

FORMAT = 1
FIRST_SAVE_SECONDS = 1.0
COST_SHARE = 1 / 200  # of the run's time, that later saves may take


def _spans_devices(x: Any) -> bool:
    return isinstance(x, jax.Array) and devices.is_sharded(x)


def _layout(arrays: list[Any]) -> list[Any]:
    return [[list(x.shape), x.dtype.name] for x in arrays]


def _seal(about: dict[str, Any]) -> str:
    return identity.digest(json.dumps(about, sort_keys=True))


class Checkpoint:
    def __init__(self, folder: Any, facts: dict[str, str], code: dict[str, str]) -> None:
        try:
            import orbax.checkpoint as ocp
        except ImportError as error:
            raise ImportError("checkpoint needs orbax: pip install orbax-checkpoint") from error
        self.ocp, self.folder = ocp, Path(folder).expanduser().resolve()
        self.about: dict[str, Any] = {"format": FORMAT, "facts": facts, "build": identity.build(), "code": code}
        self.saved_at, self.due = -1, 0.0

    def _refuse(self, cause: str) -> ValueError:
        return ValueError(f"checkpoint {self.folder} {cause}. It is left as it is: pass another folder to start afresh")

    def is_due(self) -> bool:
        return time.perf_counter() > self.due

    def save(self, t: int, snapshot: Tree, history: History) -> None:
        if t == self.saved_at:
            return
        began, args = time.perf_counter(), self.ocp.args
        carry, rows = jax.tree.leaves(snapshot), jax.tree.leaves(history.table)
        about = self.about | {"step": t, "every": history.every, "carry": _layout(carry), "history": _layout(rows)}
        about["arrays"] = identity.digest(carry + rows)
        about["digest"] = _seal(about)
        # orbax takes no array of size 0, nor one that only this process of several can see.
        arrays = {str(i): x if _spans_devices(x) else np.asarray(x) for i, x in enumerate(carry + rows) if x.size}
        options = self.ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, step_prefix="step", enable_async_checkpointing=False
        )
        with self.ocp.CheckpointManager(self.folder, options=options) as manager:
            manager.save(t, args=args.Composite(about=args.JsonSave(about), arrays=args.PyTreeSave(arrays)), force=True)
        self.saved_at, now = t, time.perf_counter()
        self.due = now + max((now - began) / COST_SHARE, FIRST_SAVE_SECONDS)

    def load(self, snapshot: Tree, history: History, end: int) -> tuple[int, Tree] | None:
        """The saved step and the like of `snapshot`, with `history` filled in; None if nothing is saved yet."""
        self.due = time.perf_counter() + FIRST_SAVE_SECONDS
        if self.folder.is_file():
            raise self._refuse("is a file, not a folder")
        names = [
            p.name for p in self.folder.glob("[!.]*") if "orbax-checkpoint-tmp" not in p.name and p.name != "lost+found"
        ]
        if not names:
            return None
        steps = [int(name[5:]) for name in names if name.startswith("step_") and name[5:].isdigit()]
        if not steps:
            raise self._refuse(f"holds other files, such as {names[0]!r}, and no checkpoint of jaxgd")
        t, (templates, structure) = max(steps), jax.tree.flatten(snapshot)
        about = self._read(t, about=self.ocp.args.JsonRestore())["about"]
        self._compare(about, templates, history)
        if t > end:
            raise self._refuse(f"is already at step {t}, past steps={end}, which counts the steps saved")
        arrays = self._arrays(t, about, templates)
        if about["arrays"] != identity.digest(arrays) or about["step"] != t:
            raise self._refuse("is damaged: its arrays do not match their digest")

        history.table = jax.tree.structure(history.table).unflatten(map(np.array, arrays[len(templates) :]))
        history.every, self.saved_at = about["every"], t
        return t, structure.unflatten(arrays[: len(templates)])

    def _read(self, t: int, **items: Any) -> Any:
        try:
            with self.ocp.Checkpointer(self.ocp.CompositeCheckpointHandler()) as reader:
                return reader.restore(self.folder / f"step_{t}", self.ocp.args.Composite(**items))
        except Exception as error:  # orbax and tensorstore raise many kinds
            raise self._refuse(f"is damaged: {str(error).strip().partition(chr(10))[0][:200]}") from error

    def _compare(self, about: Any, templates: list[Any], history: History) -> None:
        """Refuse a checkpoint of another format or another run."""
        if isinstance(about, dict) and about.get("format", FORMAT) != FORMAT:
            raise self._refuse(f"has format {about['format']}, and this jaxgd reads format {FORMAT}: upgrade jaxgd")
        if not isinstance(about, dict) or about.pop("digest", None) != _seal(about):
            raise self._refuse("is damaged: its description does not match its digest")
        if about["facts"].keys() != self.about["facts"].keys():
            raise self._refuse("belongs to another run: one is a sweep, and one is not")
        differing = [name for name, value in self.about["facts"].items() if about["facts"][name] != value]
        if about["carry"] != _layout(templates):
            differing.append("shapes of the parameters or of the optimizer's state")
        if [dtype for _, dtype in about["history"]] != [x.dtype.name for x in jax.tree.leaves(history.table)]:
            differing.append("record")
        if not differing and about["build"] == self.about["build"]:
            differing = [name for name, value in self.about["code"].items() if about["code"][name] != value][:1]
        if differing:
            raise self._refuse(f"belongs to another run, which differs in its {', '.join(differing)}")

    def _arrays(self, t: int, about: dict[str, Any], templates: list[Any]) -> list[Any]:
        """Each array, sharded as its template is."""
        layout, ocp = about["carry"] + about["history"], self.ocp
        wanted = {str(i): ocp.RestoreArgs(np.ndarray) for i, (shape, _) in enumerate(layout) if 0 not in shape}
        wanted |= {
            str(i): ocp.ArrayRestoreArgs(sharding=x.sharding)
            for i, x in enumerate(templates)
            if x.size and _spans_devices(x)
        }
        read = self._read(t, arrays=ocp.args.PyTreeRestore(wanted, restore_args=wanted))["arrays"]
        return [read[str(i)] if str(i) in read else np.zeros(*each) for i, each in enumerate(layout)]


def open_checkpoint(
    plan: Plan, jobs: Iterable[Job], params: Tree, starts: Tree, more: dict[str, Tree], score: Any = None
) -> Checkpoint | None:
    """The checkpoint for these jobs (a sweep has one for each family, and `starts` for each seed), if one is wanted."""
    if plan.checkpoint is None:
        return None
    jobs = list(jobs)
    facts = identity.facts(jobs, plan.record_every, more)
    return Checkpoint(plan.checkpoint, facts, identity.code(jobs, params, starts, score))
