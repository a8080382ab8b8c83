"""What a traced computation computes, as a digest that a checkpoint can store."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxgd import _internals
from jaxgd._internals import equations
from jaxgd.tracing.jaxprs import COUNTS, as_array, numbers

NUMBER = "the number "
WRITES = "swap", "addupdate"  # to a `jax.Ref`
CALLS = "jit", "remat2", "closed_call"
LAYOUTS = (  # the parameters that say where an operation's entries go, and in what precision
    *("dimension_numbers", "permutation", "dimension", "dimensions", "broadcast_dimensions"),
    *("new_sizes", "sizes", "reverse", "new_dtype"),
)
IDENTITIES = "copy", "device_put", "name", "reshard", "sharding_constraint"
COMMUTATIVE = "add", "mul", "max", "min", "and", "or"


def expression(jaxpr: Any, captured: Sequence[Any], written: Callable[[Any], str]) -> str:
    """A digest of the operations and the numbers that lead to a computation's outputs, the same in every process.

    It leaves out what changes no value: a `jax.jit`, a `jax.checkpoint`, a print, a sharding, the order of statements.
    `written` gives the text of a number or an array.
    """
    words = [_Expressions(written, with_rules=True).of_body(jaxpr, captured)]
    if any(equation.primitive.name in WRITES for equation in equations(jaxpr)):  # what they write has no expression
        words += map(written, numbers(jaxpr, captured))
    return _digest(words)


class _Expressions(NamedTuple):
    """Gives each variable of a jaxpr a word, which is the same for the same operations on the same words."""

    written: Callable[[Any], str]
    with_rules: bool  # whether to read custom derivatives. One may call its own function.

    def of_body(self, jaxpr: Any, captured: Sequence[Any]) -> str:
        arguments = len(jaxpr.constvars) + len(jaxpr.invars) - len(captured)
        return _digest(self.of_outputs(jaxpr, captured, [f"input {i}" for i in range(arguments)]))

    def of_outputs(self, jaxpr: Any, captured: Sequence[Any], arguments: list[str]) -> list[str]:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        words = dict(zip(inputs, [*map(self.of_number, inputs, captured, strict=False), *arguments], strict=True))

        def word(atom: Any) -> str:
            return self.of_number(atom, atom.val) if _internals.is_literal(atom) else words[atom]

        for equation in jaxpr.eqns:
            outputs = self.of_equation(equation, [word(atom) for atom in equation.invars])
            words.update(zip(equation.outvars, outputs, strict=False))
        return [word(atom) for atom in jaxpr.outvars]

    def of_number(self, atom: Any, x: Any) -> str:
        return NUMBER + self.written(as_array(atom, x))

    def of_equation(self, equation: Any, operands: list[str]) -> list[str]:
        name = equation.primitive.name
        bodies = _internals.inner_jaxprs(equation)
        if name in IDENTITIES or _is_idle_cast(equation, operands):
            return operands
        if name in CALLS:
            return self.of_outputs(bodies[0], bodies[0].consts, operands)
        inner = [self.of_body(body, body.consts) for body in bodies]
        if self.with_rules and _internals.has_rule(equation):
            with contextlib.suppress(Exception):  # a rule is the user's code, and may raise anything
                rule = _internals.rule(equation)
                inner.append(self._replace(with_rules=False).of_body(rule.jaxpr, rule.captured))
        parameters = str(jax.tree.map(str, [equation.params.get(each) for each in (*COUNTS, *LAYOUTS)]))
        whole = _digest([name, parameters, *inner, *(sorted(operands) if name in COMMUTATIVE else operands)])
        return [f"{whole}[{i}]" for i in range(len(equation.outvars))]


def _is_idle_cast(equation: Any, operands: list[str]) -> bool:
    """Whether it is one that JAX makes for a Python number, or not, depending on where a `jax.jit` stands."""
    if equation.primitive.name != "convert_element_type":
        return False
    given = equation.invars[0].aval
    return given.dtype == equation.params["new_dtype"] or (given.weak_type and operands[0].startswith(NUMBER))


def _digest(words: list[str]) -> str:
    return hashlib.sha256(repr(words).encode()).hexdigest()[:16]
