"""The folder that holds a result or a run. orbax owns the files, and makes each save atomic.

A save is the orbax step `step_<n>`, with two items. `arrays` holds the arrays by name. `about` is JSON: the format's
version, the outline of the stored tree, each array's shape and dtype, and digests of the arrays and of itself.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.storage import names
from jaxgd.storage.digests import digest

FORMAT = 2


class Save(NamedTuple):
    """What a folder holds."""

    format: int
    about: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def tree(self) -> dict[str, Tree]:
        """Of format 2: the "result" and, in a checkpoint, the "run" that goes on from it."""
        return names.decode(self.about["tree"], self.arrays)


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError("checkpoints, save and load need orbax: pip install orbax-checkpoint") from error
    return orbax.checkpoint


def _seal(about: dict[str, Any]) -> str:
    return digest(json.dumps(about, sort_keys=True))


class Folder:
    def __init__(self, path: Any, shared: bool = False) -> None:
        """`shared` says that all of JAX's processes write this folder together."""
        if re.match(r"\w\w+://", os.fspath(path)):
            raise ValueError(f"checkpoint {path} is a remote path: pass a local or mounted folder, and copy that")
        self.ocp = _orbax()
        self.path = Path(path).expanduser().resolve()
        self.shared = shared and jax.process_count() > 1

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"checkpoint {self.path} {cause}. It is left as it is: pass another folder to start afresh")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. The lock is the operating system's, so it goes when its process does."""
        if self.path.is_file():
            raise self.refusal("is a file, not a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if sys.platform == "win32" or (self.shared and jax.process_index() > 0):
            yield
            return
        import fcntl

        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self.refusal("is in use by another run") from None
            yield
        finally:
            os.close(descriptor)

    def latest(self) -> int | None:
        """The number of the last save; None if the folder is empty."""
        entries = [path.name for path in self.path.glob("[!.]*")]
        entries = [name for name in entries if "orbax-checkpoint-tmp" not in name and name != "lost+found"]
        numbers = [int(name.removeprefix("step_")) for name in entries if re.fullmatch(r"step_\d+", name)]
        if entries and not numbers:
            raise self.refusal(f"holds other files, such as {entries[0]!r}, and no checkpoint of jaxgd")
        return max(numbers, default=None)

    def _processes(self) -> Any:
        """Which processes take part in orbax's reads and writes."""
        if self.shared or (jax.process_count() == 1 and jax.process_index() == 0):
            return self.ocp.options.MultiprocessingOptions()
        index = jax.process_index()
        return self.ocp.options.MultiprocessingOptions(index, {index}, barrier_sync_key_prefix=f"jaxgd{index}")

    def write(self, number: int, tree: dict[str, Tree]) -> None:
        """Save `tree`, and then delete the older save."""
        outline, arrays = names.encode(tree)
        about = {
            "format": FORMAT,
            "tree": outline,
            "layout": [[name, list(x.shape), x.dtype.name] for name, x in arrays.items()],
            "arrays": digest(list(arrays.values())),
        }
        about["digest"] = _seal(about)
        # orbax takes no array of size 0, nor one that only this process of several can see.
        arrays = {name: x if _spans_processes(x) else np.asarray(x) for name, x in arrays.items() if x.size}
        ocp = self.ocp
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            cleanup_tmp_directories=True,
            step_prefix="step",
            enable_async_checkpointing=False,
            multiprocessing_options=self._processes(),
        )
        with ocp.CheckpointManager(self.path, options=options, item_handlers=self._handlers()) as manager:
            items = ocp.args.Composite(about=ocp.args.JsonSave(about), arrays=ocp.args.PyTreeSave(arrays))
            manager.save(number, args=items, force=True)

    def _handlers(self) -> dict[str, Any]:
        return {
            "about": self.ocp.JsonCheckpointHandler(multiprocessing_options=self._processes()),
            "arrays": self.ocp.PyTreeCheckpointHandler(multiprocessing_options=self._processes()),
        }

    def read_about(self, number: int) -> dict[str, Any]:
        about = self._restore(number, "about", self.ocp.args.JsonRestore())
        if isinstance(about, dict) and about.get("format", FORMAT) not in (1, FORMAT):
            raise self.refusal(f"has format {about['format']}, and this jaxgd reads up to {FORMAT}: upgrade jaxgd")
        if not isinstance(about, dict) or about.pop("digest", None) != _seal(about):
            raise self.refusal("is damaged: its description does not match its digest")
        return about

    def peek_at_facts(self) -> dict[str, str] | None:
        """The digests by which the stored run is known. None if there is no such run: `read` says what is wrong."""
        with contextlib.suppress(ValueError):
            if (number := self.latest()) is None:
                return None
            about = self.read_about(number)
            if about["format"] == 1:
                return about["facts"]
            if "run" in about["tree"]:
                return names.decode({"facts": dict(about["tree"]["run"]["dict"])["facts"]}, {})["facts"]
        return None

    def read(self, number: int) -> Save:
        about = self.read_about(number)
        layout: list[Any]
        if about["format"] == 1:  # its arrays are numbered
            layout = [[str(i), *entry] for i, entry in enumerate(about["carry"] + about["history"])]
        else:
            layout = about["layout"]
        wanted = {name: self.ocp.RestoreArgs(np.ndarray) for name, shape, _ in layout if 0 not in shape}
        read = self._restore(number, "arrays", self.ocp.args.PyTreeRestore(wanted, restore_args=wanted))
        arrays = {
            name: np.asarray(read[name]) if name in read else np.zeros(shape, kind) for name, shape, kind in layout
        }
        if digest(list(arrays.values())) != about["arrays"]:
            raise self.refusal("is damaged: its arrays do not match their digest")
        return Save(about["format"], about, arrays)

    def _restore(self, number: int, item: str, args: Any) -> Any:
        try:
            return self._handlers()[item].restore(
                self.ocp.path.step.epath.Path(self.path) / f"step_{number}" / item, args=args
            )
        except Exception as error:  # orbax and tensorstore raise many kinds
            first_line = str(error).strip().partition("\n")[0]
            raise self.refusal(f"is damaged: {first_line[:200]}") from error


def _spans_processes(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def save_result(path: Any, fields: dict[str, Tree], steps: int) -> None:
    """Save a result's fields, in place of an earlier saved result but never of a run's checkpoint."""
    folder = Folder(path, shared=any(map(_spans_processes, jax.tree.leaves(fields))))
    with folder.held():
        latest = folder.latest()
        if latest is not None and "run" in folder.read_about(latest).get("tree", ["run"]):
            raise folder.refusal("holds a run's checkpoint, which jaxgd.load opens and save does not replace")
        folder.write(steps if latest is None else max(steps, latest + 1), {"result": fields})
