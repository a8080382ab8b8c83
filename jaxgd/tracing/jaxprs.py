"""Facts about a traced computation: a key that identifies it, its numbers, and the memory that it takes."""

import contextlib
import hashlib
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _internals
from jaxgd._internals import equations

SMALL_BYTES = 2**12  # a constant up to this size is part of the code, and not data
# The parameters of operations that hold numbers from the user's code: exponents, counts, axes and the bounds of slices.
COUNTS = (
    *("y", "length", "k", "axis", "axes", "start_indices", "limit_indices", "strides", "slice_sizes"),
    *("padding_config", "window_dimensions", "window_strides"),
)


class UnknownComputationError(Exception):
    """Part of a computation cannot be compared with another."""


class Fingerprint(NamedTuple):
    """Two jaxprs with equal keys compute the same values and derivatives from the same inputs."""

    key: Hashable
    holds_data: bool  # whether its compiled form would keep a large array or a callback alive
    has_rules: bool  # whether it has custom derivatives, whose Python functions the jaxpr keeps alive


_known: weakref.WeakKeyDictionary[Any, dict[int, Fingerprint]] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Any, order: int) -> Fingerprint:
    """Identify a jaxpr and its derivatives up to `order`. Its own constants count as inputs, and nested ones as code.

    JAX reuses the jaxpr of a jitted function such as `jax.nn.softplus`, so each of those is read only once.
    """
    by_order = _known.setdefault(jaxpr, {})
    if order not in by_order:
        reader = _Reader(order)
        key = reader.jaxpr(jaxpr)
        by_order[order] = Fingerprint(key, reader.holds_data, reader.has_rules)
    return by_order[order]


class _Reader:
    """Turns each part of a jaxpr into a value that can be compared, and notes what the parts keep alive."""

    def __init__(self, order: int) -> None:
        self.order = order
        self.holds_data = False
        self.has_rules = False

    def jaxpr(self, jaxpr: Any) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        variables = [*inputs, *(var for equation in jaxpr.eqns for var in equation.outvars)]
        numbers = {var: number for number, var in enumerate(variables)}

        def operands(atoms: list[Any]) -> Hashable:
            return tuple((x.aval, self.array(x.val)) if _internals.is_literal(x) else numbers[x] for x in atoms)

        equations = tuple((self.operation(equation), operands(equation.invars)) for equation in jaxpr.eqns)
        return tuple(var.aval for var in inputs), equations, operands(jaxpr.outvars)

    def operation(self, equation: Any) -> Hashable:
        has_rule = _internals.has_rule(equation)
        self.has_rules |= has_rule
        derivative = self.derivative(equation) if has_rule and self.order else None
        return equation.primitive, self.value(_internals.parameters(equation)), derivative

    def derivative(self, equation: Any) -> Hashable:
        try:
            rule = _internals.rule(equation)
        except Exception as error:  # a rule is the user's code, and may raise anything
            raise UnknownComputationError from error
        return self.nested(rule.jaxpr, rule.captured, self.order - 1)

    def nested(self, jaxpr: Any, constants: list[Any], order: int) -> Hashable:
        inner = fingerprint(jaxpr, order)
        self.holds_data |= inner.holds_data
        self.has_rules |= inner.has_rules
        return inner.key, tuple(map(self.array, constants))

    def array(self, x: Any) -> Hashable:
        if _internals.is_tracer(x):
            raise UnknownComputationError
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            with _internals.outside_traces():
                return x.dtype, self.array(jax.random.key_data(x))
        x = np.asarray(x)
        if x.nbytes <= SMALL_BYTES:
            return x.shape, x.dtype, x.tobytes()
        self.holds_data = True
        return x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()

    def value(self, value: Any) -> Hashable:
        if value is None or type(value) in (int, str):
            return value
        if _internals.is_jaxpr(value):
            return self.nested(value, value.consts, self.order)
        if isinstance(value, tuple | list):
            return tuple(map(self.value, value))
        if isinstance(value, dict):
            return tuple((name, self.value(entry)) for name, entry in value.items())
        if isinstance(value, np.ndarray | jax.Array):
            return self.array(value)
        if not isinstance(value, Hashable):
            raise UnknownComputationError
        if callable(value) and not isinstance(value, type | jax.sharding.Mesh):
            self.holds_data = True
        return type(value), value


def numbers(jaxpr: Any, known: Sequence[Any], with_rules: bool = True) -> Iterator[Any]:
    """The literals, the `COUNTS` and the captured arrays of a computation, at each place where it uses one.

    `known` has the values of its first inputs, or None. A `jax.jit` is read as if its body stood in its place.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=False))

    def value(atom: Any) -> Any:
        x = atom.val if _internals.is_literal(atom) else values.get(atom)
        return None if x is None else as_array(atom, x)

    for equation in jaxpr.eqns:
        operands = [value(atom) for atom in equation.invars]
        is_jit = equation.primitive.name == "jit"
        yield from (x for x in operands if x is not None and not is_jit)
        yield from map(np.asarray, jax.tree.leaves([equation.params.get(name) for name in COUNTS]))
        for inner in _internals.inner_jaxprs(equation):
            yield from numbers(inner, [*inner.consts, *(operands if is_jit else ())], with_rules)
        if with_rules and _internals.has_rule(equation):
            yield from _numbers_of_rule(equation)
    yield from (x for atom in jaxpr.outvars if (x := value(atom)) is not None)


def as_array(atom: Any, x: Any) -> Any:
    """The value x of a literal or of a captured input."""
    if isinstance(x, jax.Ref):
        return x[...]
    return x if isinstance(x, jax.Array) else np.asarray(x, atom.aval.dtype)


def _numbers_of_rule(equation: Any) -> list[Any]:
    """Those of a custom derivative, such as a limit at which it clips the gradient."""
    with contextlib.suppress(Exception):  # a rule is the user's code, and may raise anything
        rule = _internals.rule(equation)
        return list(numbers(rule.jaxpr, rule.captured, with_rules=False))  # it may call its own function
    return []


def footprint(jaxpr: Any) -> int:
    """The bytes of all the arrays that a computation makes. XLA fuses many of them away, so this errs high."""
    total = 0
    for equation in equations(jaxpr):
        if not _internals.inner_jaxprs(equation):  # or the outputs were counted inside
            for var in equation.outvars:
                with contextlib.suppress(AttributeError):  # a token has no size
                    total += math.prod(var.aval.shape) * var.aval.dtype.itemsize
    return total


def work(jaxpr: Any) -> int:
    """About how many arithmetic operations a computation takes. A loop of unknown length counts as one turn."""
    total = 0
    for equation in jaxpr.eqns:
        if bodies := _internals.inner_jaxprs(equation):
            total += equation.params.get("length", 1) * sum(map(work, bodies))
        else:
            total += _terms(equation) * sum(math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
    return total


def _terms(equation: Any) -> int:
    """How many numbers go into each number that an equation makes."""
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    if equation.primitive.name == "conv_general_dilated":
        _, *summed = equation.params["dimension_numbers"].rhs_spec
        return math.prod(equation.invars[1].aval.shape[axis] for axis in summed)
    return 1


def has_vector_products(jaxpr: Any) -> bool:
    """Whether a computation multiplies by a vector, as a linear model does and a network on batches does not."""

    def has_a_vector(equation: Any) -> bool:
        contracted, batch = equation.params["dimension_numbers"]
        return any(
            math.prod(size for axis, size in enumerate(operand.aval.shape) if axis not in (*summed, *shared)) == 1
            for operand, summed, shared in zip(equation.invars, contracted, batch, strict=True)
        )

    return any(has_a_vector(each) for each in equations(jaxpr) if each.primitive.name == "dot_general")


def precision(jaxpr: Any) -> float:
    """The machine epsilon of the narrowest floats that a computation makes."""
    dtypes = {getattr(var.aval, "dtype", None) for equation in equations(jaxpr) for var in equation.outvars}
    floats = [dtype for dtype in dtypes if dtype is not None and jnp.issubdtype(dtype, jnp.inexact)]
    return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)
