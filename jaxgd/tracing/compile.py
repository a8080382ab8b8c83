"""Compiled programs, found again by what they compute.

It differs from `jax.jit` in three ways. The user's functions are traced on every call of `minimize` or `sweep`, so a
program never answers for an old version of them. The arrays that they capture are arguments of the program, so the
cache holds no data. And XLA compiles on other threads, while the next program is traced.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd import _internals
from jaxgd._tree import Tree
from jaxgd.tracing import convolutions, jaxprs, threads
from jaxgd.tracing.cache import Entry, current_cache, owners_of
from jaxgd.tracing.calls import Packed, Trace, Traces, UserCall, kinds, promotion
from jaxgd.tracing.forward import by_forward_mode

# LLVM's levels on a CPU. The first compiles about a fifth sooner. The second matters where the time goes into a product
# of a matrix and a vector, which it makes up to twice as fast.
QUICK = 1
THOROUGH = 3

DEBUGGING = "disable_jit", "debug_nans", "debug_infs"


@dataclasses.dataclass
class Program:
    """A compiled `f(job, *arrays)`, with the arrays that the user's functions hold now."""

    entry: Entry
    constants: list[Any]

    @property
    def shapes(self) -> Tree:
        return self.entry.shapes

    def __call__(self, job: Packed, *arrays: Tree) -> Any:
        return self.entry.wait()(self.constants, job.arrays, *arrays)

    def as_constant(self, job: Packed, *arrays: Tree) -> Any:
        """The same call, hidden from differentiation."""
        return self.entry.made(*jax.lax.stop_gradient((self.constants, job.arrays, *arrays)))

    def by_forward_mode(self, job: Packed, *arrays: Tree) -> Any:
        """The same call, for a program that only forward-mode derivatives go through."""
        return by_forward_mode(self.entry.made, self.constants, job.arrays, *arrays)


@dataclasses.dataclass
class _Uncompiled(Program):
    """Under `jax.disable_jit`: f itself, so that the user's functions see concrete arrays."""

    f: Callable[..., Tree]

    def __call__(self, job: Packed, *arrays: Tree) -> Any:
        with jax.disable_jit():
            return jax.tree.map(jnp.asarray, self.f(job.job, *jax.tree.map(jnp.asarray, arrays)))


class Description(NamedTuple):
    """What tracing alone tells of a program."""

    shapes: Tree  # of its outputs
    footprint: int  # an estimate of its working memory in bytes, on the high side
    work: int  # an estimate of its arithmetic operations
    has_convolutions: bool


class Compiler(contextlib.ExitStack):
    """Finds or compiles the programs of one call of `minimize` or `sweep`, as a context manager around that call.

    Inside the context jaxgd's own code is free of strict rank and dtype promotion. The user's functions are not.
    JAX's switches for debugging are off too, since a carry rightly holds inf and NaN. `debugging` has what they were.
    """

    def __init__(self, order: int) -> None:
        """`order` is the highest derivative that the programs take of the user's functions."""
        super().__init__()
        self.cache = current_cache()
        self.traces = Traces(order)
        self.programs: dict[Hashable, Program] = {}
        self.debugging = {name: _internals.setting(name) for name in DEBUGGING}
        for switch in (jax.disable_jit, jax.debug_nans, jax.debug_infs):
            self.enter_context(switch(False))
        self.enter_context(promotion("allow", "standard"))
        self.callback(self.traces.clear)
        self.callback(self.programs.clear)

    def describe(self, f: Callable[..., Tree], job: Packed, *arrays: Tree) -> Description:
        """Trace `f(job, *arrays)`, and compile nothing."""
        program = self._find(_description, f, job, arrays)
        return Description(program.shapes, *program.entry.made)

    def compile(
        self, f: Callable[..., Tree], job: Packed, *arrays: Tree, donate: bool = False, thorough: bool = False
    ) -> Program:
        """Start to compile `f(job, *arrays)`. With `donate`, a call donates the first of `arrays`."""
        if self.debugging["disable_jit"]:
            return _Uncompiled(self._find(_description, f, job, arrays).entry, [], f)
        return self._find(_Executable(donate, THOROUGH if thorough else QUICK), f, job, arrays)

    def inline(self, f: Callable[..., Tree], job: Packed, *arrays: Tree) -> Program:
        """`f(job, *arrays)` as a jitted function, for a caller that is itself traced."""
        return self._find(_inlined, f, job, arrays)

    def run(self, f: Callable[..., Tree], job: Packed, *arrays: Tree) -> Any:
        return self.compile(f, job, *arrays)(job, *arrays)

    def traces_in(self, f: Callable[..., Tree], job: Packed, *arrays: Tree) -> list[Trace]:
        """Of the calls that `f` makes to the user's code, in order."""
        return [self.traces.of(call, job) for call in self._find(_description, f, job, arrays).entry.computations]

    def _find(self, make: Callable[..., Any], f: Callable[..., Tree], job: Packed, arrays: tuple[Tree, ...]) -> Program:
        leaves, structure = jax.tree.flatten(arrays)
        kind = make, f, self.traces.order, job.kind, structure, kinds(leaves)
        this_call = kind, job.device, *job.objects
        program = self.programs.get(this_call)
        if program is None:
            program = self.programs[this_call] = self._reuse(kind, job) or self._make(kind, make, f, job, arrays)
        return program

    def _reuse(self, kind: Hashable, job: Packed) -> Program | None:
        for entry in tuple(self.cache.versions(kind)):
            constants = entry.constants_for(job, self.traces)
            if constants is not None:
                return Program(entry, job.beside(constants))
        return None

    def _make(
        self, kind: Hashable, make: Callable[..., Any], f: Callable[..., Tree], job: Packed, arrays: tuple[Tree, ...]
    ) -> Program:
        calls: dict[UserCall, Trace] = {}

        def program(job_arrays: list[Any], *arrays: Tree) -> Tree:
            with self.traces.noting(job, calls):
                return f(job.holding(job_arrays), *arrays)

        mesh = _mesh_of((job.arrays, arrays))
        with jax.sharding.use_abstract_mesh(mesh):
            jaxpr, captured, shapes = _internals.stage(program, job.arrays, *arrays)
        constants = [self.traces.on_device(constant) for constant in captured]
        traced = _Traced(f.__name__, jaxpr, jax.tree.structure(shapes), mesh)
        placed = job.beside(constants)
        entry = Entry(calls, constants, shapes, make(self, traced, placed, job.arrays, *arrays))
        if entry.reusable:
            self.cache.remember(kind, entry, owners_of(calls, job, keeps_jaxpr=make is _inlined))
        return Program(entry, placed)


def _mesh_of(tree: Tree) -> Any:
    """The mesh in force; else that of an argument with Explicit axes, whose gradients JAX cannot take without it."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return next((mesh for mesh in meshes if mesh.explicit_axes), current) if current.empty else current


class _Traced(NamedTuple):
    name: str
    jaxpr: Any
    structure: Any  # of the outputs
    mesh: Any


def _description(_: Compiler, traced: _Traced, *arguments: Tree) -> tuple[Any, ...]:
    facts = jaxprs.footprint, jaxprs.work, convolutions.has_convolutions
    return tuple(fact(traced.jaxpr) for fact in facts)


def _inlined(_: Compiler, traced: _Traced, *arguments: Tree) -> Any:
    return _jitted(traced)


def _jitted(traced: _Traced, donate: tuple[int, ...] = ()) -> Any:
    name, jaxpr, structure, mesh = traced
    if jax.default_backend() == "cpu":
        jaxpr = convolutions.with_fast_convolutions(jaxpr)

    def run(constants: list[Any], *inputs: Tree) -> Tree:
        with jax.sharding.use_abstract_mesh(mesh):
            return structure.unflatten(_internals.evaluate(jaxpr, constants, *jax.tree.leaves(inputs)))

    run.__name__ = f"jaxgd_{name.lstrip('_')}"
    return jax.jit(run, donate_argnums=donate, keep_unused=not mesh.empty)  # the arguments bring the mesh's devices


@dataclasses.dataclass(frozen=True)
class _Executable:
    """Compiles a traced program, on another thread."""

    donates: bool
    highest_level: int

    def __call__(self, compiler: Compiler, traced: _Traced, *arguments: Tree) -> Future[Any]:
        lowered = _jitted(traced, donate=(2,) if self.donates else ()).lower(*arguments)
        level = self.highest_level if jaxprs.has_vector_products(traced.jaxpr) else QUICK
        options = {"xla_backend_optimization_level": level} if jax.default_backend() == "cpu" else None
        return threads.start(compiler, [functools.partial(lowered.compile, options)])[0]
