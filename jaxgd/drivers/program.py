"""Compilation of functions whose arguments mix arrays with Python objects, such as the user's objective.

It differs from `jax.jit` in two ways. Arrays that a function captures are passed to XLA as arguments, so their size
adds nothing to the time to compile. And a function is traced again when a number or an array that it reads has changed.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxgd._checks import is_tracer
from jaxgd._tree import Node, Tree, static
from jaxgd.drivers.captures import Same, captured

CACHE_SIZE = 128
ARRAYS = (jax.Array, np.ndarray, np.number)


def under_trace() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or any other transformation."""
    current, top_level = _trace_states()
    return current() != top_level


@functools.cache
def _trace_states() -> tuple[Callable[[], Any], Any]:
    from jax.extend.core import get_opaque_trace_state  # here, as it takes longer to import than all of jaxgd

    with jax.core.eval_context():
        return get_opaque_trace_state, get_opaque_trace_state()


class Packed(Node):
    """A pytree split into the leaves that are traced and everything else, which is a key of the cache."""

    traced: list[Any]
    structure: Any = static()
    others: tuple[Any, ...] = static()  # for each leaf: None if it is traced, else (a key for it, what it captures)

    def unpack(self) -> Any:
        traced = iter(self.traced)
        leaves = (next(traced) if other is None else other[0] for other in self.others)
        return self.structure.unflatten(leaf.value if isinstance(leaf, Same) else leaf for leaf in leaves)


def pack(tree: Any) -> Packed:
    leaves, structure = jax.tree.flatten(tree)
    traced, others = [], list[Any]()
    for leaf in leaves:
        if type(leaf) in (int, float, complex) or isinstance(leaf, ARRAYS):
            traced.append(leaf)
            others.append(None)
        else:
            others.append((leaf if _hashes(leaf) else Same(leaf), captured(leaf)))
    return Packed(traced, structure, tuple(others))


def _hashes(value: Any) -> bool:
    try:
        return isinstance(hash(value), int)
    except TypeError:
        return False


def _mesh_of(tree: Tree) -> Any:
    """The mesh in force; else that of an argument with Explicit axes, whose gradients JAX cannot take without it."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if mesh.explicit_axes), current) if current.empty else current


class Program:
    """f(job, *arrays), traced for one structure and one set of shapes."""

    def __init__(self, f: Callable[..., Tree], job: Packed, *arrays: Tree) -> None:
        mesh = _mesh_of((job, arrays))
        with jax.sharding.use_abstract_mesh(mesh):
            trace = jax.make_jaxpr(lambda job, *rest: f(job.unpack(), *rest), return_shape=True)
            closed, self.shapes = trace(job, *arrays)
        self.jaxpr, self.captured = closed.jaxpr, list(closed.consts)
        self.reusable = not any(map(is_tracer, self.captured))
        if self.reusable:
            with jax.ensure_compile_time_eval():
                self.captured = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in self.captured]
        structure = jax.tree.structure(self.shapes)

        def run(captured: list[Any], *inputs: Tree) -> Tree:
            with jax.sharding.use_abstract_mesh(mesh):
                return structure.unflatten(jax.core.eval_jaxpr(closed.jaxpr, captured, *jax.tree.leaves(inputs)))

        run.__name__ = f"jaxgd_{getattr(f, '__name__', 'program')}"
        self.run = jax.jit(run, keep_unused=not mesh.empty)  # the arguments bring the mesh's devices
        self.pace = 1.0  # the steps that fill one chunk's time, as last measured

    def __call__(self, job: Packed, *arrays: Tree) -> Any:
        return self.run(self.captured, job.traced, *arrays)

    def as_constant(self, job: Packed, *arrays: Tree) -> Any:
        """The same call, hidden from differentiation."""
        return self.run(*jax.lax.stop_gradient((self.captured, job.traced, *arrays)))


_programs: OrderedDict[Hashable, Program] = OrderedDict()


def _kind(leaf: Any) -> Hashable:
    """What a trace knows of a leaf. `jax.typeof` would do, but it is slow on Python and NumPy values."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, leaf.dtype
    return getattr(leaf, "aval", None) or type(leaf).__name__


def program(f: Callable[..., Tree], job: Packed, *arrays: Tree) -> Program:
    """The `Program` for these arguments, traced now unless a recent one fits."""
    leaves, structure = jax.tree.flatten((job, arrays))
    settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision, jax.sharding.get_abstract_mesh()  # type: ignore[attr-defined]
    key = f, structure, tuple(map(_kind, leaves)), settings
    found = _programs.pop(key, None) or Program(f, job, *arrays)
    if found.reusable:
        _programs[key] = found
        if len(_programs) > CACHE_SIZE:
            _programs.popitem(last=False)
    return found
