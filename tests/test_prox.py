import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from jaxgd import prox
from jaxgd._tree import absolute, norm

EPS = 1e-12


def indicator(holds):
    return lambda x: 0.0 if holds(x) else np.inf


# Each prox with its h, written in NumPy on the flat vector.
PROXES = {
    "l1": (prox.l1(0.7), lambda x: 0.7 * np.abs(x).sum()),
    "l1-spared": (prox.l1({"a": 0.0, "b": 0.7}), lambda x: 0.7 * np.abs(x[2:]).sum()),
    "l2": (prox.l2(0.7), lambda x: 0.35 * x @ x),
    "elastic_net": (prox.elastic_net(0.3, 2.0), lambda x: 0.3 * np.abs(x).sum() + x @ x),
    "group_lasso": (prox.group_lasso(1.5), lambda x: 1.5 * (np.linalg.norm(x[:2]) + np.linalg.norm(x[2:]))),
    "group_rows": (prox.group_lasso(1.5, axis=-1), lambda x: 1.5 * np.linalg.norm(x.reshape(3, 2), axis=1).sum()),
    "box": (prox.box(-0.3, {"a": 0.1, "b": np.inf}), indicator(lambda x: x.min() >= -0.3 and x[:2].max() <= 0.1)),
    "nonnegative": (prox.nonnegative(), indicator(lambda x: x.min() >= 0)),
    "l2_ball": (prox.l2_ball(1.5), indicator(lambda x: np.linalg.norm(x) <= 1.5 + EPS)),
    "l1_ball": (prox.l1_ball(1.5), indicator(lambda x: np.abs(x).sum() <= 1.5 + EPS)),
    "simplex": (prox.simplex(), indicator(lambda x: x.min() >= 0 and abs(x.sum() - 1) <= EPS)),
}


def flat(operator):
    return lambda z, step: ravel_pytree(operator({"a": z[:2], "b": z[2:].reshape(2, 2)}, step))[0]


@pytest.mark.parametrize(("operator", "h"), PROXES.values(), ids=PROXES)
def test_prox_meets_its_definition(operator, h, x64):
    """p = prox(z) if and only if (z - p) / step is a subgradient of h at p."""
    rng = np.random.default_rng(0)
    z, steps = rng.normal(size=(60, 6)) * rng.choice([0.1, 1, 5], (60, 1)), rng.uniform(0.1, 2, 60)
    p = np.asarray(jax.jit(jax.vmap(flat(operator)))(z, steps))
    values = np.array([h(x) for x in p])
    assert np.isfinite(values).all()
    others = np.concatenate([p, 0.999 * p[0] + 0.001 * p, p[0] + 1e-3 * rng.normal(size=(60, 6))])
    h_others = np.array([h(u) for u in others])
    for z_i, p_i, step, value in zip(z, p, steps, values, strict=True):
        assert (h_others >= value + (others - p_i) @ (z_i - p_i) / step - 1e-9).all()
    assert operator.penalty({"a": p[0, :2], "b": p[0, 2:].reshape(2, 2)}) == pytest.approx(values[0])


@pytest.mark.parametrize("operator", [operator for operator, _ in PROXES.values()], ids=PROXES)
def test_derivative_dtype_and_nan(operator, x64):
    z, v = np.random.default_rng(1).normal(size=(2, 6))
    with_slope = jax.jit(lambda z: jax.jvp(lambda z: flat(operator)(z, 0.5), (z,), (v,)))
    np.testing.assert_allclose(with_slope(z)[1], (with_slope(z + 1e-7 * v)[0] - with_slope(z)[0]) / 1e-7, atol=1e-5)
    chex.assert_tree_all_finite(with_slope(0 * z))
    assert np.isnan(with_slope(np.full(6, np.nan))[0]).all()
    for dtype in (jnp.bfloat16, jnp.float32):
        assert jax.eval_shape(flat(operator), jnp.zeros(6, dtype), np.float64(0.5)).dtype == dtype


@pytest.mark.parametrize(
    ("operator", "z", "wanted"),
    [
        (prox.l2_ball(1.0), [1e20, 0], [1, 0]),
        (prox.l2_ball(0.0), [0.0, 0], [0, 0]),
        (prox.l1_ball(1.0), [3.0, -1], [1, 0]),
        (prox.l1_ball(0.0), [3.0, -1], [0, 0]),
        (prox.l1_ball(1.0), [-1e20, 3], [-1, 0]),
        (prox.simplex(), [0.4, 0.3, -0.4, 0.5], [1 / 3, 7 / 30, 0, 13 / 30]),
        (prox.simplex(), [1e20, 1e20, 0], [0.5, 0.5, 0]),
        (prox.l1([0.0, 2.0]), [1.0, 1], [1, 0]),
        (prox.l1(1.0), [3 + 4j, 0.5j], [2.4 + 3.2j, 0]),
    ],
)
def test_known_values(operator, z, wanted):
    np.testing.assert_allclose(operator(jnp.array(z), 1.0), wanted, rtol=1e-6, atol=0)


def test_simplex_agrees_with_optax_on_a_long_vector():
    z = jnp.asarray(np.random.default_rng(0).normal(size=5000) / 100)
    np.testing.assert_allclose(prox.simplex()(z, 1.0), optax.projections.projection_simplex(z), atol=1e-7)


@pytest.mark.parametrize("h", [norm, lambda x: absolute(x).sum(), prox.l1(1.0).penalty, prox.group_lasso(1.0).penalty])
def test_subgradient_at_zero_is_zero(h):
    np.testing.assert_array_equal(jax.grad(h)(jnp.zeros(3)), 0)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: prox.l1(-1), "strength"),
        (lambda: prox.l2(np.nan), "strength"),
        (lambda: prox.group_lasso({"a": -1.0}), "strength"),
        (lambda: prox.elastic_net(1, -1), "l2"),
        (lambda: prox.l2_ball(-1), "radius"),
        (lambda: prox.l1_ball([1, 2]), "radius"),
        (lambda: prox.box(1, 0), "lower"),
        (lambda: prox.box([0, 2], [1, 1]), "lower"),
        (lambda: prox.box({"a": 0, "b": 2}, 1), "lower"),
        (lambda: prox.box(0, np.nan), "upper"),
    ],
)
def test_bad_constants_are_refused(make, name):
    with pytest.raises(ValueError, match=name):
        make()


def test_simplex_keeps_many_small_entries():
    z = np.full(10**5, 0.1 / (10**5 - 1), np.float32)
    z[0] = 0.9
    np.testing.assert_allclose(prox.simplex()(jnp.asarray(z), 1.0), z, rtol=1e-3)


def test_constants_follow_the_tree():
    params = {"w": jnp.ones(2), "rest": [jnp.ones(()), None]}
    clipped = prox.box(0, {"w": [0.25, 2], "rest": 0.5})(params, 1.0)
    chex.assert_trees_all_equal(clipped, {"w": jnp.array([0.25, 1]), "rest": [jnp.array(0.5), None]})
    with pytest.raises(ValueError, match=r"broadcast to.*\(2,\); got \(3,\)"):
        prox.l1(np.ones(3))(jnp.ones(2), 1.0)


@pytest.mark.parametrize("size", [0, 1e-35, 1e-13, 1, 1e13, 1e37])
def test_norm_at_any_size(size):
    assert jax.jit(norm)([np.float32([3 * size]), np.float32(4 * size)]) == pytest.approx(5 * size, rel=1e-6, abs=0)
