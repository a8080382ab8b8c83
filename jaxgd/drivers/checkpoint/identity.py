"""What tells one run from another, so that a checkpoint is never continued by the wrong one. A run is its numbers."""

import difflib
import functools
import itertools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._user_code import is_array
from jaxgd.drivers.checkpoint import numbers, probes
from jaxgd.drivers.checkpoint.call import Call
from jaxgd.storage import changes
from jaxgd.tracing.compile import Compiler
from jaxgd.tracing.expressions import expression
from jaxgd.tracing.jaxprs import SMALL_BYTES

LIBRARIES = "jaxgd", "jax", "jaxlib", "optax", "flax", "equinox", "haiku"  # whose own literals stand in a trace
MOST_SHOWN = 4  # of the changed numbers in one part

type Entry = list[Any]  # a name, and the text of a number or the summary of an array


class Identity:
    """Of a call."""

    def __init__(self, compiler: Compiler, call: Call, steps: int) -> None:
        self.compiler = compiler
        self.call = call
        self.counts = probes.counts_over(steps, call.specimens[0].params)
        self.probes = self._probes_at(self.counts)
        traces = numbers.traces_of(compiler, call.specimens)
        found_numbers = {
            "arguments": numbers.in_arguments(call),
            "start": numbers.in_start(call),
            "traces": numbers.in_traces(traces),
        }
        self.summaries: dict[int, tuple[Any, changes.Summary]] = {}  # each array is held, lest another get its `id`
        self.arrays: dict[str, Any] = {}  # the same arrays, by their digests
        self.written = {
            kind: {part: [[name, self._written(x)] for name, x in found] for part, found in parts.items()}
            for kind, parts in found_numbers.items()
        }
        self.expressions = {
            part: [expression(trace.jaxpr, trace.captured, lambda x: _key(self._written(x))) for trace in of_part]
            for part, of_part in traces.items()
        }

    @functools.cached_property
    def stored(self) -> dict[str, Any]:
        """What JSON keeps of it."""
        probed = {"counts": self.counts, "probes": self.probes.figures()}
        return self.written | probed | {"expressions": self.expressions, "versions": _versions()}

    def _probes_at(self, counts: list[int]) -> probes.Probes:
        return probes.Probes(self.compiler, self.call.specimens, counts, probes.on_some_rows)

    def _written(self, x: Any) -> Any:
        """The text of a number, or the summary of an array."""
        if id(x) in self.summaries:
            return self.summaries[id(x)][1]
        is_key = is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        array = jax.random.key_data(x) if is_key else x
        if not is_array(array) or not array.ndim:
            return _text(x)
        summary = changes.summary(array)
        self.summaries[id(x)] = x, summary
        self.arrays[summary["digest"]] = array
        return summary

    def differences(self, old: dict[str, Any]) -> dict[str, list[str]]:
        """The parts in which the run that stored `old` differs from this one, each with its changed numbers."""
        now = self.stored
        found = {
            part: self._changes(part, entries, now["arguments"][part]) for part, entries in old["arguments"].items()
        }
        found = {part: said for part, said in found.items() if said}
        if found.keys() & {*numbers.SETTINGS, "grid", "report_on"}:  # then the rest cannot be compared
            return found

        is_upgraded = any(now["versions"].get(name, version) != version for name, version in old["versions"].items())
        for part in old["traces"]:
            if said := self._changes_of_code(part, old, is_upgraded):
                found.setdefault(part, said)
        if said := self._changes_of_start(old["start"]["x0"]):
            found["x0"] = said
        figures = now["probes"] if old["counts"] == now["counts"] else self._probes_at(old["counts"]).figures()
        return found | {part: [] for part in probes.differences(old["probes"], figures) if part not in found}

    def _changes_of_code(self, part: str, old: dict[str, Any], is_upgraded: bool) -> list[str]:
        """The expressions decide, and the lists of numbers say how. A save that has no expressions has those alone."""
        lists = old["traces"][part], self.written["traces"][part]
        if is_upgraded:
            return self._changes(part, *map(_data_among, lists))
        if "expressions" not in old:
            return self._changes(part, *lists)
        if old["expressions"][part] == self.expressions[part]:
            return []
        return self._changes(part, *lists) or ["it does other operations on the same numbers"]

    def _changes(self, part: str, old: list[Entry], new: list[Entry]) -> list[str]:
        keys = [[(name, _key(written)) for name, written in entries] for entries in (old, new)]
        if keys[0] == keys[1]:
            return []
        if len(old) == len(new):
            pairs: Any = (pair for pair, a, b in zip(zip(old, new, strict=True), *keys, strict=True) if a != b)
        else:
            edits = difflib.SequenceMatcher(a=keys[0], b=keys[1]).get_opcodes()
            runs = (itertools.zip_longest(old[a:b], new[c:d]) for tag, a, b, c, d in edits if tag != "equal")
            pairs = itertools.chain.from_iterable(runs)
        said = (self._in_words(part, *pair) for pair in itertools.islice(pairs, 100))
        return list(dict.fromkeys(said))[:MOST_SHOWN]

    def _in_words(self, part: str, old: Entry | None, new: Entry | None) -> str:
        def name(entry: Entry) -> str:
            words = {"": "it", "literal": "a number", "captured": f"one of the arrays that the {part} reads"}
            return words.get(entry[0], str(entry[0]))

        if old is None or new is None or old[0] != new[0]:
            before, now = ("nothing" if x is None else f"{name(x)} = {_shown(x[1])}" for x in (old, new))
            return f"it had {before}, and has {now}"
        if isinstance(old[1], dict) and isinstance(new[1], dict):
            return f"{name(new)} {changes.describe(old[1], new[1], self.arrays[new[1]['digest']])}"
        return f"{name(new)} was {_shown(old[1])}, and is {_shown(new[1])}"

    def _changes_of_start(self, old: list[Entry]) -> list[str]:
        """A start that another machine computes may round otherwise. So the probes judge it, but for a single entry."""
        said = []
        for (name, before), (_, now) in zip(old, self.stored["start"]["x0"], strict=False):
            x = self.arrays[now["digest"]]
            if change := changes.one_change(before, now, x):
                rounding = probes.ULPS * jnp.finfo(x.dtype).eps if jnp.issubdtype(x.dtype, jnp.inexact) else 0
                if not np.isclose(change.old, change.new, rtol=float(rounding), atol=0):
                    said.append(f"{name} {changes.describe(before, now, x)}")
        return said[:MOST_SHOWN]


def _text(x: Any) -> str:
    """The shortest digits that tell a number from all others of its dtype. 3 and 3.0 are the same."""
    text = str(np.asarray(x)[()] if is_array(x) else x)
    if is_array(x) and jnp.issubdtype(x.dtype, jnp.floating):
        text = repr(float(text))
    return text if isinstance(x, str) else text.removesuffix(".0")


def _key(written: Any) -> Any:
    return written["digest"] if isinstance(written, dict) else written


def _shown(written: Any) -> str:
    return f"an array {written['dtype']}{written['shape']}" if isinstance(written, dict) else written


def _data_among(entries: list[Entry]) -> list[Entry]:
    """The large arrays, each once. A number or a small array may be a library's own, and shows in the probes."""

    def size(written: Any) -> int:
        return math.prod(written["shape"]) * np.dtype(written["dtype"]).itemsize if isinstance(written, dict) else 0

    distinct = {written["digest"]: [name, written] for name, written in entries if size(written) > SMALL_BYTES}
    return sorted(distinct.values(), key=lambda entry: (entry[1]["shape"], entry[1]["digest"]))


def _versions() -> dict[str, str]:
    return {name: getattr(sys.modules[name], "__version__", "") for name in LIBRARIES if name in sys.modules}
