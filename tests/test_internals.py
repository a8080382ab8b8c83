"""What jaxgd takes from JAX beyond its stable interface. After an upgrade, the test that fails names what has moved."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import _internals
from tests.drivers.common import compiles_nothing


def only_equation(f, *args):
    (equation,) = jax.make_jaxpr(f)(*args).eqns
    return equation


def scaled_gradient(kind, scale):
    """The identity, with a derivative of `scale`."""
    if kind == "jvp":
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
    else:
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, cotangent: (scale * cotangent,))
    return f


def test_no_other_module_reaches_into_jax():
    pattern = r"jax\.(core|extend|_src|interpreters|custom_batching|config\.jax_)|from jax import"
    sources = Path(jaxgd.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(pattern, path.read_text("utf-8"))] == ["_internals.py"]


def test_each_function_has_a_test():
    functions = re.findall(r"^def (\w+)", inspect.getsource(_internals), re.MULTILINE)
    assert [name for name in functions if f"test_{name}" not in globals()] == []


def test_is_tracer():
    assert jax.jit(_internals.is_tracer)(1.0)
    assert not _internals.is_tracer(jnp.ones(2))


def test_outside_traces():
    def f(x):
        with _internals.outside_traces():
            total = float(jnp.ones(3).sum())
        return x + total

    assert jax.jit(f)(1.0) == 4


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(jnp.array([x]))])
def test_under_trace(transform):
    assert transform(lambda x: x * _internals.under_trace())(1.0) == 1
    assert not _internals.under_trace()


def test_this_trace():
    def outer(x):
        back = _internals.this_trace()

        def inner(y):
            with back():
                sine = jnp.sin(x)
            return y * sine

        return jax.jit(inner)(x)

    assert [equation.primitive.name for equation in jax.make_jaxpr(outer)(1.0).eqns] == ["sin", "jit"]


def test_setting():
    with jax.enable_x64(True):
        assert _internals.setting("enable_x64")
    assert not _internals.setting("enable_x64")


def test_with_vmap_rule():
    f = _internals.with_vmap_rule(lambda x: x, lambda size, are_mapped, x: (x.sum(), False))
    assert (f(2.0), jax.vmap(f)(jnp.ones(3)).tolist()) == (2, [3, 3, 3])


def test_stage():
    captured = jnp.arange(3.0)
    staged = _internals.stage(lambda x: {"y": x * captured}, 2.0)
    assert (staged.captured[0] is captured, staged.jaxpr.consts, staged.shapes["y"].shape) == (True, [], (3,))


def test_evaluate():
    captured = jnp.arange(3.0)
    jaxpr = _internals.stage(lambda x: x * captured, 2.0).jaxpr
    assert _internals.evaluate(jaxpr, [jnp.ones(3)], 5.0)[0].tolist() == [5, 5, 5]


def test_is_jaxpr():
    assert _internals.is_jaxpr(only_equation(jax.jit(jnp.square), 1.0).params["jaxpr"])


def test_is_literal():
    assert list(map(_internals.is_literal, only_equation(lambda x: x * 2.0, 1.0).invars)) == [False, True]


def test_inner_jaxprs():
    loop = only_equation(lambda x: jax.lax.while_loop(lambda x: x < 1, jnp.exp, x), 0.0)
    assert sorted(inner.eqns[0].primitive.name for inner in _internals.inner_jaxprs(loop)) == ["exp", "lt"]


def test_equations():
    jaxpr = jax.make_jaxpr(jax.jit(lambda x: jax.lax.sin(x)))(1.0)
    assert [equation.primitive.name for equation in _internals.equations(jaxpr)] == ["jit", "sin"]


def test_has_primitive():
    jaxpr = jax.make_jaxpr(jax.nn.relu)(1.0)
    assert (_internals.has_primitive(jaxpr, "max"), _internals.has_primitive(jaxpr, "min")) == (True, False)


def test_rewritten():
    jaxpr = _internals.stage(lambda x: jax.lax.cond(x < 1, jnp.sin, jnp.exp, x), 0.0).jaxpr
    assert _internals.evaluate(_internals.rewritten(jaxpr, "sin", lambda _: jnp.cos), [], 0.0) == [1]


def test_apply():
    assert _internals.apply(only_equation(lambda x: x**2, 1.0), jnp.float32(2), y=3) == 8


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_has_rule(kind):
    assert _internals.has_rule(only_equation(scaled_gradient(kind, 2.0), 1.0))
    assert not _internals.has_rule(only_equation(jax.jit(jnp.square), 1.0))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_parameters(kind):
    assert _internals.parameters(only_equation(lambda x: x**3, 1.0))["y"] == 3
    assert not any(map(callable, _internals.parameters(only_equation(scaled_gradient(kind, 2.0), 1.0)).values()))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_rule(kind):
    jaxpr, captured, _ = _internals.rule(only_equation(scaled_gradient(kind, 7.0), jnp.float32(1)))
    assert _internals.evaluate(jaxpr, captured, np.float32(3), np.float32(1)) == [3, 7]


def test_has_tangent_of_custom_vjp():
    functions = [scaled_gradient(kind, 2.0) for kind in ("jvp", "vjp")]
    tangents = [jax.make_jaxpr(lambda x, f=f: jax.jvp(f, (x,), (x,)))(1.0) for f in functions]
    assert list(map(_internals.has_tangent_of_custom_vjp, tangents)) == [False, True]


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_the_coming_custom_derivatives_compile_once_and_their_rules_count(kind):
    def one_step(scale):
        def loss(x):
            return jax.nn.relu(scaled_gradient(kind, scale)(x))

        return jaxgd.minimize(loss, 10.0, jaxgd.gd(1), steps=1).params

    was = _internals.setting(f"custom_{kind}3")
    jax.config.update(f"jax_custom_{kind}3", True)
    try:
        assert [one_step(2.0), one_step(3.0)] == [8, 7]
        with compiles_nothing():
            assert one_step(2.0) == 8
    finally:
        jax.config.update(f"jax_custom_{kind}3", was)
