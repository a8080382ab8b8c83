"""Every use of JAX beyond its stable interface. `tests/test_internals.py` has a test for each name here.

Other modules read only the documented fields of a jaxpr: its variables, its equations, and their parameters.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

type Jaxpr = core.Jaxpr
type Equation = Any  # a `core.JaxprEqn`, whose variables are typed too loosely to be of use

# The parameters in which a primitive keeps a derivative rule as a Python function, which JAX traces only on demand.
_RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
}

# Traces and settings


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def outside_traces() -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX computes at once, even inside `jit`."""
    return jax.core.eval_context()


def under_trace() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or any other transformation."""
    here = core.get_opaque_trace_state()
    with outside_traces():
        return here != core.get_opaque_trace_state()


def this_trace() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A way back to the caller's trace from one that is nested in it."""
    with core.take_current_trace() as trace:
        return lambda: core.set_current_trace(trace)


def setting(name: str) -> Any:
    """The value of one of JAX's settings, such as "enable_x64", on this thread."""
    return getattr(jax.config, f"jax_{name}")


def with_vmap_rule(f: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, which `vmap` replaces by `rule(size, are_mapped, *args) -> (outputs, are_mapped)`."""
    custom = jax.custom_batching.custom_vmap(f)
    custom.def_vmap(rule)
    return custom


# Jaxprs


class Staged(NamedTuple):
    """A function as a jaxpr that holds no data. Its first inputs are the arrays that the function captured."""

    jaxpr: Jaxpr
    captured: list[Any]
    shapes: Any  # of the outputs


def stage(f: Callable[..., Any], *args: Any) -> Staged:
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    jaxpr = core.Jaxpr(closed.constvars, closed.invars, closed.outvars, closed.eqns, closed.effects, closed.debug_info)
    return Staged(jaxpr, list(closed.consts), shapes)


def evaluate(jaxpr: Jaxpr, captured: list[Any], *inputs: Any) -> list[Any]:
    """The flat outputs of a staged function."""
    return jax.core.eval_jaxpr(jaxpr, captured, *inputs)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr)


def is_literal(operand: Any) -> bool:
    return isinstance(operand, core.Literal)


def inner_jaxprs(equation: Equation) -> list[Jaxpr]:
    """The bodies of a loop, a branch or a call."""
    if (operation := equation.params.get("_prim")) is not None:  # a primitive of `hijax`, as under jax_custom_jvp3
        return [jax.make_jaxpr(operation.expand)(*operation.in_avals)]
    return list(core.jaxprs_in_params(equation.params))


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, those inside loops, branches and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def rewritten(node: Any, name: str, replacement: Callable[[Equation], Callable[..., Any] | None]) -> Any:
    """A jaxpr in which each equation of the primitive `name` calls its `replacement`, if it has one."""

    def new(equation: Equation) -> Equation:
        if equation.primitive.name != name:
            return equation.replace(params={key: rewritten(p, name, replacement) for key, p in equation.params.items()})
        if (f := replacement(equation)) is None:
            return equation
        (call,) = jax.make_jaxpr(jax.jit(f))(*(operand.aval for operand in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    if type(node) is tuple:
        return tuple(rewritten(each, name, replacement) for each in node)
    if is_jaxpr(node) and has_primitive(node, name):
        return node.replace(eqns=[new(equation) for equation in node.eqns])
    return node


def has_primitive(jaxpr: Jaxpr, name: str) -> bool:
    return any(equation.primitive.name == name for equation in equations(jaxpr))


def apply(equation: Equation, *operands: Any, **changes: Any) -> Any:
    """The equation's operation on other operands, with these parameters changed."""
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params | changes))


# Custom derivatives


def has_rule(equation: Equation) -> bool:
    """Whether its derivative is a Python function, as that of a `custom_jvp` or a `custom_vjp` is."""
    return equation.primitive.name in _RULES or "_prim" in equation.params


def parameters(equation: Equation) -> dict[str, Any]:
    """All that decides what an equation computes from its operands, but for the rule of its derivative."""
    hidden = {"name", "_prim", *_RULES.get(equation.primitive.name, ())}
    shown = {name: value for name, value in equation.params.items() if name not in hidden}
    expansion = inner_jaxprs(equation) if "_prim" in equation.params else None
    return shown | {"expansion": expansion, "metadata": repr(equation.ctx.xla_metadata)}


def rule(equation: Equation) -> Staged:
    """What the rule of an equation's derivative computes, where no input is known to be constant."""
    fixed = equation.params.get("num_consts", 0)
    if "jvp_jaxpr_fun" in equation.params:
        jaxpr, captured, _ = equation.params["jvp_jaxpr_fun"].call_wrapped(*[False] * (len(equation.invars) - fixed))
        return Staged(jaxpr, list(captured), None)

    def is_inexact(x: Any) -> bool:
        return jnp.issubdtype(x.dtype, jnp.inexact)

    candidates = enumerate(equation.invars[fixed:], fixed)
    moving = [place for place, operand in candidates if not is_literal(operand) and is_inexact(operand.aval)]

    def pull_back(operands: list[Any], cotangents: list[Any]) -> Any:
        def call(moved: dict[int, Any]) -> list[Any]:
            outputs = apply(equation, *(moved.get(place, operand) for place, operand in enumerate(operands)))
            return list(filter(is_inexact, outputs))

        outputs, vjp = jax.vjp(call, {place: operands[place] for place in moving})
        return outputs, vjp(cotangents)

    cotangents = [output.aval for output in equation.outvars if is_inexact(output.aval)]
    return stage(pull_back, [operand.aval for operand in equation.invars], cotangents)


def has_tangent_of_custom_vjp(jaxpr: Jaxpr) -> bool:
    """JAX traces a tangent through a `custom_vjp`, and refuses it only when it compiles."""
    return has_primitive(jaxpr, "custom_lin")
