"""A folder of saves, which no save makes worse.

A save is written under a hidden name and synced to the disk. Only then is it renamed to `step_<n>`, and only after that
are older saves deleted. They too are renamed first, so whatever bears such a name is whole.
"""

import contextlib
import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxgd._tree import Tree
from jaxgd.storage import saves
from jaxgd.storage.saves import Save, UnreadableError

SCRATCH = ".jaxgd-scratch"  # holds a save that is not yet whole, or no longer
MARKS = "about/metadata", "arrays/_METADATA"  # a folder with either is a save, though it may be damaged
OUR_NAMES = {"about", "metadata", "arrays", "_CHECKPOINT_METADATA", "commit_success.txt"}  # in a save and its `about`


class Folder:
    def __init__(self, path: Any, shared: bool = False) -> None:
        """`shared` says that all of JAX's processes write this folder together."""
        if re.match(r"\w\w+://", os.fspath(path)):
            raise ValueError(f"checkpoint {path} is a remote path: pass a local or mounted folder, and copy that")
        saves.require_orbax()
        self.path = Path(path).expanduser().resolve()
        self.shared = shared and jax.process_count() > 1
        self.is_keeper = not self.shared or jax.process_index() == 0  # whether this process renames and deletes

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"checkpoint {self.path} {cause}. It is left as it is: pass another folder to start afresh")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. The lock is the operating system's, so it goes when its process does."""
        if self.path.is_file():
            raise self.refusal("is a file, not a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"checkpoint {self.path} cannot be written: pass another folder")
        if sys.platform == "win32" or not self.is_keeper:
            yield
            return
        import fcntl

        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self.refusal("is in use by another run") from None
            except OSError:  # this file system has no locks
                pass
            yield
        finally:
            os.close(descriptor)

    # Reading

    def saves(self) -> list[Path]:
        """From the oldest to the latest."""
        named = [path for path in self.path.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
        return sorted((path for path in named if any((path / mark).is_file() for mark in MARKS)), key=_number)

    def latest(self) -> Path | None:
        """None if the folder is empty. One that holds only other files is refused."""
        if found := self.saves():
            return found[-1]
        if (self.path / MARKS[0]).is_file():
            raise self.refusal("is one save of a folder: pass that folder, and to jaxgd.load the save's step=")
        for path in self.path.glob("[!.]*"):
            if "orbax-checkpoint-tmp" not in path.name and path.name != "lost+found":
                raise self.refusal(f"holds other files, such as {path.name!r}, and no checkpoint of jaxgd")
        return None

    def about(self, save: Path) -> dict[str, Any]:
        with self._refusing(save):
            return saves.read_about(save)

    def read(self, save: Path) -> Save:
        with self._refusing(save):
            return saves.read(save, self.shared)

    @contextlib.contextmanager
    def _refusing(self, save: Path) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            others = [step for step, path in self.steps().items() if path != save]
            hint = f". jaxgd.load(folder, step={others[-1]}) opens another of its saves" if others else ""
            raise self.refusal(f"{error}{hint}") from error

    def steps(self) -> dict[int, Path]:
        """The saves whose descriptions can be read, by their runs' steps. Of several at one step, the latest."""
        found = {}
        for save in self.saves():
            with contextlib.suppress(UnreadableError):
                found[saves.read_about(save).get("step", _number(save))] = save
        return found

    def open(self, step: int | None) -> Save:
        """The save at this step, or the latest. A run may save meanwhile, and delete the one that is being read."""
        while True:
            listed = self._listing()
            try:
                return self.read(self._save_at(step))
            except ValueError, FileNotFoundError:
                if self._listing() == listed:
                    raise

    def _listing(self) -> set[Path]:
        return set(self.path.glob("step_*"))

    def _save_at(self, step: int | None) -> Path:
        if (latest := self.latest()) is None:
            raise FileNotFoundError(f"{self.path} holds no saved result and no checkpoint")
        if step is None:
            return latest
        if step not in (kept := self.steps()):
            raise ValueError(
                f"step must be one that {self.path} has kept, {sorted(kept)}; got {step}. "
                "jaxgd.Checkpoint(folder, every=, keep=) says which are"
            )
        return kept[step]

    # Writing

    def write(self, tree: dict[str, Tree], about: dict[str, Any], keep: int | None) -> None:
        """Save `tree`, of the run at `about["step"]`. Then delete the saves that it supersedes."""
        scratch = self.path / SCRATCH
        self._clear(scratch)  # a run that was killed may have left it
        try:
            about = about | saves.write_arrays(scratch / "new", tree, self.shared)
            if self.is_keeper:
                saves.write_about(scratch / "new", about)
                self._commit(scratch / "new", about["step"])
                for old in self._superseded(keep):
                    old.rename(scratch / old.name)
        finally:
            self._clear(scratch)
        if self.shared:
            from jax.experimental import multihost_utils

            multihost_utils.sync_global_devices("jaxgd has saved")

    def _commit(self, new: Path, step: int) -> None:
        """Its number is its step, unless that would not make it the latest, or the name is taken."""
        number = max([step, *(_number(save) + 1 for save in self.saves())])
        while os.path.lexists(self.path / f"step_{number}"):
            number += 1
        for path in [*new.rglob("*"), new]:  # orbax syncs neither its own metadata nor any folder
            _sync(path)
        new.rename(self.path / f"step_{number}")
        _sync(self.path)
        _sync(self.path.parent)

    def _superseded(self, keep: int | None) -> list[Path]:
        """All our saves but the latest `keep`, and but the latest whose run had not diverged."""
        if keep is None:
            return []
        ours = list(filter(_is_ours_alone, self.saves()))
        last_good = next((save for save in reversed(ours) if not saves.read_about(save).get("diverged")), None)
        return [save for save in ours[:-keep] if save != last_good]

    def _clear(self, scratch: Path) -> None:
        if self.is_keeper:
            shutil.rmtree(scratch, ignore_errors=True)


def _number(save: Path) -> int:
    return int(save.name.removeprefix("step_"))


def _is_ours_alone(save: Path) -> bool:
    """Whether jaxgd wrote this save, and nobody has put a file into it since."""
    try:
        saves.read_about(save)
    except UnreadableError:
        return False
    return not save.is_symlink() and {path.name for path in (*save.iterdir(), *save.glob("about/*"))} <= OUR_NAMES


def _sync(path: Path) -> None:
    """Wait until a file, or the entries of a folder, are on the disk. Some systems cannot do that for a folder."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_folder or error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def save_result(path: Any, fields: dict[str, Tree], step: int) -> None:
    """Save a result's fields, in place of an earlier saved result but never of a run's checkpoint."""
    folder = Folder(path, shared=any(map(saves.spans_processes, jax.tree.leaves(fields))))
    with folder.held():
        latest = folder.latest()
        if latest is not None and "run" in folder.about(latest).get("tree", ["run"]):
            raise folder.refusal("holds a run's checkpoint, which jaxgd.load opens and save does not replace")
        folder.write({"result": fields}, {"step": step}, keep=1)
