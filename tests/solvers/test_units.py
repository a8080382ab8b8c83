"""The default method in any units, on classical problems, and at any size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from benchmarks.classical import more_garbow_hillstrom
from jaxgd import Status, minimize, prox
from jaxgd.solvers.newton import MOST_VARIABLES


def smooth_loss(z, A, y):
    return jnp.mean(jnp.logaddexp(A @ z - y, y - A @ z))


def rescaled(x, units, scale, A, y):
    return scale * smooth_loss(x / units, A, y)


def regression(d):
    rng = np.random.default_rng(d)
    A = rng.normal(size=(3 * d + 20, d)) / d**0.5
    return A, A @ rng.normal(size=d) + 0.3 * rng.normal(size=len(A))


@pytest.mark.parametrize("d", [4, 400])
@pytest.mark.parametrize("limit", [np.inf, 0.5])
def test_any_units_give_the_same_minimum(d, limit, x64):
    A, y = regression(d)

    def with_gradient(z):
        return np.mean(np.logaddexp(A @ z - y, y - A @ z)), A.T @ np.tanh(A @ z - y) / len(y)

    options = {"ftol": 0, "gtol": 1e-12}
    wanted = scipy.optimize.minimize(
        with_gradient, np.zeros(d), jac=True, bounds=[(-limit, limit)] * d, options=options
    )
    rng = np.random.default_rng(0)
    for scale in (1e-9, 1e9, *10 ** rng.uniform(-9, 9, 2)):
        units = 10 ** rng.uniform(-5, 5, d)
        bounds = prox.box(-limit * units, limit * units)
        result = minimize(rescaled, np.zeros(d), args=(units, float(scale), A, y), prox=bounds)
        assert result.status is Status.CONVERGED
        assert result.value / scale == pytest.approx(wanted.fun, rel=1e-11)
        np.testing.assert_allclose(result.params / units, wanted.x, atol=1e-4)


@pytest.mark.parametrize("name", ["Brown badly scaled", "Meyer", "Powell singular 100"])
def test_classical_problems(name, x64):
    case = more_garbow_hillstrom()[name]
    result = minimize(case.f, case.x0)
    assert result.status is Status.CONVERGED
    assert result.steps < 300
    assert result.value == pytest.approx(case.minima[0], rel=1e-5, abs=1e-20)


def test_a_valley_whose_curvature_float32_cannot_hold():
    t = np.linspace(0, 1.15, 24)
    y = 0.1 * np.exp(-t) + 0.9 * np.exp(-3 * t) + 1.5 * np.exp(-5 * t)

    def misfit(p):
        return jnp.sum((jnp.exp(-jnp.outer(t, p["rates"])) @ p["weights"] - y) ** 2)

    result = minimize(misfit, {"weights": np.array([0.5, 3.6, 4]), "rates": np.array([0.7, 4.2, 6.3])})
    assert result.status is Status.CONVERGED
    np.testing.assert_allclose(np.sort(result.params["rates"]), [1, 3, 5], rtol=0.03)


@pytest.mark.parametrize("d", [pytest.param(3, marks=pytest.mark.slow), MOST_VARIABLES + 1])
def test_a_few_steps_are_differentiated_as_they_are(d, x64):
    A, y = regression(d)

    def after_steps(shift):
        return minimize(smooth_loss, np.ones(d), args=(A, y + shift), steps=2).params.sum()

    h = 1e-6
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(after_steps)))(jnp.array([-h, 0, h]))
    assert slopes[1] == pytest.approx(float(values[2] - values[0]) / (2 * h), rel=1e-5)


def test_a_million_variables_need_memory_in_proportion():
    def solve(center):
        return minimize(lambda x: jnp.sum(jnp.cosh(x - center)), jnp.zeros_like(center)).params

    center = jax.ShapeDtypeStruct((10**6,), np.float32)
    assert jax.jit(solve).lower(center).compile().memory_analysis().temp_size_in_bytes < 64 * 4 * 10**6
