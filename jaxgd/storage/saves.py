"""One save: a folder with the JSON file `about/metadata`, and with `arrays`, which orbax writes and reads.

`about` has the format's version, the outline of the stored tree, each array's name, shape and dtype, and digests of
the arrays and of itself. Small arrays are packed into one, since orbax takes about a millisecond for each.
"""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.storage import names
from jaxgd.storage.digests import digest

FORMAT = 3
PACKED = "packed"  # the name of the bytes of all the small arrays, in the order of the layout
PACKED_BYTES = 2**16  # orbax writes so many in a tenth of the time that it takes for an array of their own


class UnreadableError(Exception):
    """Its message says why, after the name of the folder."""


class Save(NamedTuple):
    about: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def format(self) -> int:
        return self.about["format"]

    def tree(self) -> dict[str, Tree]:
        """From format 2 on: the "result" and, in a checkpoint, the "run" that goes on from it."""
        return names.decode(self.about["tree"], self.arrays)


def require_orbax() -> None:
    """It takes a while to import, so that is left to the first read or write."""
    if importlib.util.find_spec("orbax") is None:
        raise ImportError("checkpoints, save and load need orbax: pip install orbax-checkpoint")


def spans_processes(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def _is_spread(x: Any) -> bool:
    """Whether each process must write its own part. orbax takes no JAX array that only one of several can see."""
    return spans_processes(x) and not x.is_fully_replicated


def write_arrays(path: Path, tree: dict[str, Tree], shared: bool) -> dict[str, Any]:
    """Write the arrays of `tree`, and return what `about` must say of them. If `shared`, every process must."""
    import orbax.checkpoint as ocp

    outline, arrays = names.encode(tree)
    arrays = {name: x if _is_spread(x) else np.asarray(x) for name, x in arrays.items()}
    small = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray) and x.nbytes <= PACKED_BYTES}
    packed = np.frombuffer(b"".join(x.tobytes() for x in small.values()) + b"\0", np.uint8)  # orbax takes no empty one
    items = {name: x for name, x in arrays.items() if name not in small} | {PACKED: packed}

    processes = _processes(shared)
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=processes)
    with ocp.Checkpointer(handler, multiprocessing_options=processes) as checkpointer:
        try:
            checkpointer.save(path / "arrays", args=ocp.args.PyTreeSave(items))
        except ValueError as error:  # tensorstore's kind for a full disk
            raise OSError(f"the save could not be written, and the older ones are kept: {error}") from error
    layout = [[name, list(x.shape), x.dtype.name] for name, x in arrays.items()]
    return {"tree": outline, "layout": layout, "packed": list(small), "arrays": digest(list(items.values()))}


def write_about(path: Path, about: dict[str, Any]) -> None:
    about = about | {"format": FORMAT}
    (path / "about").mkdir()
    (path / "about" / "metadata").write_text(json.dumps(about | {"digest": _seal(about)}), "utf-8")


def read_about(path: Path) -> dict[str, Any]:
    try:
        about = json.loads((path / "about" / "metadata").read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise UnreadableError(f"is damaged: {error}") from error
    if isinstance(about, dict) and about.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise UnreadableError(f"has format {about['format']}, and this jaxgd reads up to {FORMAT}: upgrade jaxgd")
    if not isinstance(about, dict) or about.pop("digest", None) != _seal(about):
        raise UnreadableError("is damaged: its description does not match its digest")
    return about


def read(path: Path, shared: bool) -> Save:
    about = read_about(path)
    layout: list[Any] = about.get("layout", [])
    if about["format"] == 1:  # its arrays are numbered
        layout = [[str(i), *entry] for i, entry in enumerate(about["carry"] + about["history"])]
    kinds = {name: (shape, np.dtype(dtype)) for name, shape, dtype in layout}
    packed = dict.fromkeys(about.get("packed", ()))

    alone = [name for name in kinds if name not in packed] + [PACKED] * ("packed" in about)
    empty = {name: np.zeros(*kinds[name]) for name in kinds if 0 in kinds[name][0]}
    stored = empty | _read_items(path, [name for name in alone if name not in empty], shared)
    items = {name: stored[name] for name in alone}
    if digest(list(items.values())) != about["arrays"]:
        raise UnreadableError("is damaged: its arrays do not match their digest")

    offset = 0
    for name in packed:
        shape, dtype = kinds[name]
        items[name] = np.frombuffer(items[PACKED], dtype, math.prod(shape), offset).reshape(shape).copy()
        offset += items[name].nbytes
    return Save(about, {name: items[name] for name in kinds})


def _read_items(path: Path, wanted: list[str], shared: bool) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp
    from etils import epath

    as_numpy = dict.fromkeys(wanted, ocp.RestoreArgs(np.ndarray))
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_processes(shared))
    args = ocp.args.PyTreeRestore(as_numpy, restore_args=as_numpy)
    try:
        items = handler.restore(epath.Path(path / "arrays"), args=args)
    except MemoryError, PermissionError:
        raise
    except Exception as error:  # orbax and tensorstore raise many kinds
        first_line = str(error).strip().partition("\n")[0]
        raise UnreadableError(f"is damaged: {first_line[:200]}") from error
    return {name: np.asarray(x) for name, x in items.items()}


def _processes(shared: bool) -> Any:
    """Which processes take part in orbax's reads and writes."""
    from orbax.checkpoint.options import MultiprocessingOptions

    if shared or jax.process_count() == 1:
        return MultiprocessingOptions()
    index = jax.process_index()
    return MultiprocessingOptions(index, {index}, barrier_sync_key_prefix=f"jaxgd{index}")


def _seal(about: dict[str, Any]) -> str:
    return digest(json.dumps(about, sort_keys=True))
