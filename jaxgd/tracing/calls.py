"""A program's calls to the user's code, each traced by itself so that it can be compared with an earlier one."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import _internals
from jaxgd._internals import is_tracer
from jaxgd._tree import Tree
from jaxgd._user_code import Opaque, caller, reveal
from jaxgd.tracing import jaxprs


class Packed:
    """A job, split once into the arrays that a program takes and the objects that only tracing sees."""

    def __init__(self, job: Tree, device: Any = None) -> None:
        """`device` is where its programs run, if that is not for their arguments to say."""
        self.job = job
        self.device = device
        leaves, structure = jax.tree.flatten(job)
        self.arrays = [leaf for leaf in leaves if not isinstance(leaf, Opaque)]
        self.objects = [leaf for leaf in leaves if isinstance(leaf, Opaque)]
        self.kind = structure, kinds(leaves)

    def beside(self, tree: Tree) -> Tree:
        """`tree` on this job's device, if it has one."""
        if self.device is None:
            return tree
        return jax.tree.map(lambda x: x if isinstance(x, jax.Ref) else jax.device_put(x, self.device), tree)

    def holding(self, arrays: list[Any]) -> Tree:
        """The job with other arrays, such as tracers."""
        remaining = iter(arrays)
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, Opaque) else next(remaining), self.job)


def kinds(leaves: list[Any]) -> Hashable:
    """What a compiled program depends on in its arguments: their shapes, dtypes and places."""
    default_device = _internals.setting("default_device")

    def kind(leaf: Any) -> Any:
        if isinstance(leaf, Opaque) or type(leaf) is float:
            return type(leaf)
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False, None
        if is_tracer(leaf) or not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            return jax.typeof(leaf)
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), _place(leaf.sharding, default_device)

    return tuple(map(kind, leaves))


@functools.lru_cache(256)
def _place(sharding: Any, default_device: Any) -> Any:
    """A sharding; or None for the default device, where a NumPy array would go too."""
    if sharding is None or hasattr(sharding, "mesh"):
        return sharding
    return None if sharding.device_set == {default_device or jax.local_devices()[0]} else sharding


class UserCall(NamedTuple):
    """One call that a program makes to the user's code, with nothing of the user's in it."""

    f: Callable[..., Tree]
    structure: Any  # of the arguments
    leaves: tuple[Any, ...]  # the type of each array; for an `Opaque` leaf, its place among the job's objects
    mesh: Any

    def objects(self, job: Packed) -> list[Opaque]:
        return [job.objects[leaf] for leaf in self.leaves if isinstance(leaf, int)]


class Trace(NamedTuple):
    """What a `UserCall` computes now."""

    jaxpr: Any
    captured: list[Any]
    structure: Any  # of the outputs
    fingerprint: jaxprs.Fingerprint | None  # None if the computation cannot be compared with another


class Traces:
    """The user's code as it computes during one call of `minimize` or `sweep`."""

    def __init__(self, order: int) -> None:
        """`order` is the highest derivative that the programs take of the user's functions."""
        self.order = order
        self.users_promotion = _internals.setting("numpy_rank_promotion"), _internals.setting("numpy_dtype_promotion")
        self.traces: dict[Hashable, Trace] = {}
        self.copies: dict[str, tuple[Any, jax.Array]] = {}

    def clear(self) -> None:
        """Let go of the user's arrays. JAX converts a float64 array anew only once its last conversion is gone."""
        self.traces.clear()
        self.copies.clear()

    def of(self, call: UserCall, job: Packed) -> Trace:
        """What this call computes now. Programs that make the same call share one trace."""
        leaves = [job.objects[leaf] if isinstance(leaf, int) else leaf for leaf in call.leaves]
        this_call = call.f, call.structure, tuple(leaves), call.mesh
        if this_call in self.traces:
            return self.traces[this_call]

        def flat(*arrays: Any) -> Tree:
            remaining = iter(arrays)
            filled = [leaf if isinstance(leaf, Opaque) else next(remaining) for leaf in leaves]
            return call.f(*reveal(call.structure.unflatten(filled)))

        types = [leaf for leaf in leaves if not isinstance(leaf, Opaque)]
        with _calls_made_by(None), jax.sharding.use_abstract_mesh(call.mesh):
            with promotion(*self.users_promotion):
                jaxpr, constants, shapes = _internals.stage(flat, *types)
            try:
                fingerprint = jaxprs.fingerprint(jaxpr, self.order)
            except jaxprs.UnknownComputationError:
                fingerprint = None
        captured = [self.on_device(constant) for constant in constants]
        self.traces[this_call] = Trace(jaxpr, captured, jax.tree.structure(shapes), fingerprint)
        return self.traces[this_call]

    def on_device(self, constant: Any) -> Any:
        """A JAX array for a NumPy one, copied once however many calls capture it."""
        if isinstance(constant, jax.Array | jax.Ref):
            return constant
        memory = str(np.asarray(constant).__array_interface__)
        if memory not in self.copies:
            with _internals.outside_traces():
                self.copies[memory] = constant, jax.device_put(constant)
        return self.copies[memory][1]

    @contextlib.contextmanager
    def noting(self, job: Packed, noted: dict[UserCall, Trace]) -> Iterator[None]:
        """While a program of `job` is traced, make its calls to the user's code from their traces, and note each."""
        in_the_program = _internals.this_trace()

        def make_call(f: Callable[..., Tree], args: Tree) -> Tree:
            leaves, structure = jax.tree.flatten(args)
            types = tuple(job.objects.index(leaf) if isinstance(leaf, Opaque) else jax.typeof(leaf) for leaf in leaves)
            call = UserCall(f, structure, types, jax.sharding.get_abstract_mesh())
            trace = noted[call] = self.of(call, job)
            if trace.fingerprint is None:  # a derivative rule may close over values that exist only in a real call
                with _calls_made_by(None):
                    return f(*reveal(args))
            with in_the_program():  # or a `jax.jit` around this call would compile the arrays in
                captured = [x if isinstance(x, jax.Ref) else jax.device_put(x) for x in trace.captured]
            arrays = [leaf for leaf in leaves if not isinstance(leaf, Opaque)]
            return trace.structure.unflatten(_internals.evaluate(trace.jaxpr, captured, *arrays))

        with _calls_made_by(make_call):
            yield


@contextlib.contextmanager
def promotion(rank: str, dtype: Any) -> Iterator[None]:
    """Set how strict JAX is with mixed ranks and dtypes."""
    with jax.numpy_rank_promotion(rank), jax.numpy_dtype_promotion(dtype):
        yield


@contextlib.contextmanager
def _calls_made_by(make_call: Any) -> Iterator[None]:
    token = caller.set(make_call)
    try:
        yield
    finally:
        caller.reset(token)
