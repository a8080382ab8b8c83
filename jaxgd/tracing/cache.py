"""Programs that are kept between calls, each with the user's computations for which it holds. None keeps data."""

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future
from types import FunctionType
from typing import Any

import jax

from jaxgd._internals import is_tracer, outside_traces
from jaxgd._tree import Node, Tree, static
from jaxgd.tracing.calls import Packed, Trace, Traces, UserCall, kinds

CACHE_SIZE = 256  # the kinds of call that are remembered
VERSIONS = 32  # the programs for one kind of call, which differ in the user's functions


class Entry:
    """Something `made` from a program's jaxpr, and what the user's code computed when it was traced."""

    def __init__(self, calls: dict[UserCall, Trace], constants: list[Any], shapes: Tree, made: Any) -> None:
        self.computations = {call: (trace.fingerprint, trace.structure) for call, trace in calls.items()}
        self.shapes = shapes
        self.made = made
        self.owners: list[weakref.ref[Any]] = []
        self.pace = 1.0  # the steps that fill one chunk's time, as last measured

        captured = [array for trace in calls.values() for array in trace.captured]
        self.captured_kinds = kinds(captured)
        self.first_places = _first_places(captured)
        places = dict(zip(map(id, captured), self.first_places, strict=True))
        # Each constant of the program is the place of an array that the user's code captured, or one of jaxgd's own.
        self.constants = [places.get(id(constant), constant) for constant in constants]

        comparable = all(trace.fingerprint is not None for trace in calls.values())
        all_hoisted = places.keys() <= set(map(id, constants))
        self.reusable = comparable and all_hoisted and not any(map(is_tracer, self.constants))

    def is_ready(self) -> bool:
        return not isinstance(self.made, Future) or self.made.done()

    def wait(self) -> Any:
        """What was made, once XLA has finished with it."""
        return self.made.result() if isinstance(self.made, Future) else self.made

    def constants_for(self, job: Packed, traces: Traces) -> list[Any] | None:
        """The program's constants for this job; None if the user's code now computes something else."""
        captured = []
        for call, computation in self.computations.items():
            trace = traces.of(call, job)
            if (trace.fingerprint, trace.structure) != computation:
                return None
            captured += trace.captured
        if kinds(captured) != self.captured_kinds or _first_places(captured) != self.first_places:
            return None
        return [captured[constant] if type(constant) is int else constant for constant in self.constants]


def _first_places(arrays: list[Any]) -> list[int]:
    """For each array, where it first stands in the list. A program takes an array only once."""
    first: dict[int, int] = {}
    return [first.setdefault(id(array), place) for place, array in enumerate(arrays)]


class Cache:
    """For each kind of call, the entries that differ in the user's functions."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, list[Entry]] = OrderedDict()

    def versions(self, kind: Hashable) -> list[Entry]:
        """The entries of this kind, the latest first."""
        versions = self.entries[kind] = self.entries.pop(kind, [])
        if len(self.entries) > CACHE_SIZE:
            self.entries.popitem(last=False)
        return versions

    def remember(self, kind: Hashable, entry: Entry, owners: list[Any]) -> None:
        """Keep an entry while all its `owners` live. It replaces an older entry of theirs."""
        if not all(isinstance(inspect.unwrap(owner), FunctionType | functools.partial) for owner in owners):
            return  # a callback may be a method of such an object, which the entry would then keep alive
        entry.owners = [weakref.ref(owner) for owner in owners]
        versions = self.versions(kind)
        others = [old for old in versions if not owners or old.owners != entry.owners]
        versions[:] = [entry, *others][:VERSIONS]
        for owner in owners:
            weakref.finalize(owner, _forget, weakref.ref(self), weakref.ref(entry))


def _forget(cache: weakref.ref[Cache], entry: weakref.ref[Entry]) -> None:
    for versions in list((cache() or Cache()).entries.values()):
        versions[:] = [other for other in versions if other is not entry()]


def owners_of(calls: dict[UserCall, Trace], job: Packed, keeps_jaxpr: bool) -> list[Any]:
    """The user's functions that a program must not outlive, since it holds data or Python code of theirs."""
    owners = []
    for call, trace in calls.items():
        assert trace.fingerprint is not None
        if trace.fingerprint.holds_data or (keeps_jaxpr and trace.fingerprint.has_rules):
            owners += [each.value for each in call.objects(job) if callable(each.value)]
    return owners


class _Holder(Node):
    cache: Cache = static()


@jax.jit
def _new_cache() -> _Holder:
    return _Holder(Cache())


def current_cache() -> Cache:
    """The cache for JAX's settings of the moment.

    JAX traces a jitted function once for each combination of its settings, and again after `jax.clear_caches`.
    """
    with outside_traces():
        return _new_cache.eval_shape().cache
