"""What CONVERGED means with no `tol`. The functions of two variables share one program for each method."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Status, minimize, prox

SALARIES = np.random.default_rng(0).normal(50_000, 12_000, 1000).astype(np.float32)
NORMAL = [SALARIES.mean(dtype=float), np.log(SALARIES.std(dtype=float))]
FUNCTIONS = {
    "bowl": lambda a, b: (a - 1) ** 2 + 2 * (b - 3) ** 2,
    "origin": lambda a, b: a**2 + 2 * b**2,
    "long": lambda a, b: (a - 1) ** 2 + (b / 3e5 - 1) ** 2,
    "normal": lambda a, b: jnp.mean(b + ((SALARIES - a) * jnp.exp(-b)) ** 2 / 2),
    "faint": lambda a, b: 1e-8 * (a - 1000) ** 2,
    "wall": lambda a, b: jnp.where(a > 0, 2 * a - jnp.log(a), 1e25),
    "cusp": lambda a, b: (a + 1) ** 2 + a**1.5 + 1e-4 * (b - 3) ** 2,
    "offset": lambda a, b: 1e8 + 100 * (b - a**2) ** 2 + (1 - a) ** 2,
    "giant": lambda a, b: (a - 1e6) ** 2 + jnp.cosh(b - 1),
    "saddle": lambda a, b: a**2 + (b**2 - 1) ** 2 - 1,
    "kink": lambda a, b: jnp.mean(jnp.abs(SALARIES[:101] - a - b * SALARIES[101:202])),
    "ramp": lambda a, b: a + b**2,
    "tail": lambda a, b: jnp.exp(-a - b),
}


def chosen(x, index):
    return jax.lax.switch(index, list(FUNCTIONS.values()), *x)


def solve(name, x0, optimizer=None, lower=-np.inf, objective=chosen):
    index = jnp.int32(list(FUNCTIONS).index(name))
    bounds = {} if isinstance(optimizer, optax.GradientTransformation) else {"prox": prox.box(float(lower), np.inf)}
    return minimize(objective, np.array(x0, np.float32), optimizer, args=(index,), **bounds)


@pytest.mark.parametrize(
    ("name", "x0", "lower", "wanted"),
    [
        ("long", [0, 0], -np.inf, [1, 3e5]),
        ("normal", [0, 0], -np.inf, NORMAL),
        ("faint", [500, 7], 0, [1000, 7]),
        ("wall", [10, 7], -np.inf, [0.5, 7]),
        ("cusp", [5, 0], 0, [0, 3]),
        ("offset", [-1.2, 1], -np.inf, [1, 1]),
        ("giant", [0, 9], -np.inf, [1e6, 1]),
        ("saddle", [1, 0], 0, [0, 1]),
        ("bowl", [1, 3], -np.inf, [1, 3]),
    ],
)
def test_the_default_method_finds_what_a_small_gradient_hides(name, x0, lower, wanted):
    result = solve(name, x0, lower=lower)
    assert result.status is Status.CONVERGED
    assert result.steps < 100
    np.testing.assert_allclose(result.params, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "cause"), [("kink", "a kink"), ("ramp", "no minimiser"), ("tail", "no minimiser")])
def test_a_warning_names_the_cause(name, cause):
    with pytest.warns(jaxgd.ConvergenceWarning, match=cause):
        assert solve(name, [0, 0]).status is Status.STALLED


@pytest.mark.parametrize(
    ("name", "rate", "wanted"), [("bowl", 0.1, [1, 3]), ("bowl", 1e-3, [1, 3]), ("origin", 0.1, 0)]
)
def test_a_named_optimizer_converges_where_it_is_right(name, rate, wanted):
    result = solve(name, [5, 5], jaxgd.gd(rate))
    assert result.status is Status.CONVERGED
    np.testing.assert_allclose(result.params, wanted, atol=1e-4)


@pytest.mark.parametrize(("name", "cause"), [("long", "leave optimizer out"), ("saddle", "saddle")])
def test_a_named_optimizer_does_not_where_it_is_wrong(name, cause):
    with pytest.warns(jaxgd.ConvergenceWarning, match=cause):
        assert solve(name, [0.5, 0], jaxgd.gd(0.1)).status is Status.STALLED


def test_a_run_that_ends_above_its_start_has_not_converged():
    def pit(x):
        return 1 - jnp.exp(-(x**2))

    with pytest.warns(jaxgd.ConvergenceWarning):
        result = minimize(pit, 0.5, jaxgd.gd(100.0), tol=1e-6)  # one step leaves the pit for a plateau
    assert (result.status, result.value, result.grad_norm) == (Status.STALLED, 1, 0)


def test_an_objective_without_a_second_derivative():
    @np.errstate(over="ignore")  # a trial may go far
    def on_host(x):
        z = (SALARIES - float(x[0])) * np.exp(-float(x[1]))
        grad = [-z.mean() * np.exp(-float(x[1])), 1 - np.mean(z**2)]
        return np.float32(x[1] + np.mean(z**2) / 2), np.array(grad, np.float32)

    def forward(x):
        return jax.pure_callback(on_host, (x[0], x), x)

    opaque = jax.custom_vjp(lambda x: forward(x)[0])
    opaque.defvjp(forward, lambda grad, weight: (weight * grad,))
    result = minimize(opaque, np.zeros(2))
    assert result.status is Status.CONVERGED
    np.testing.assert_allclose(result.params, NORMAL, rtol=1e-5)


def test_a_prox_that_couples_variables():
    def scaled(x, scale, name):
        return scale * jnp.where(name == 0, FUNCTIONS["bowl"](*x), FUNCTIONS["normal"](*x))

    def run(scale, name, radius):
        return minimize(scaled, np.zeros(2), args=(scale, jnp.int32(name)), prox=prox.l2_ball(radius))

    for scale in (1e-9, 1.0, 1e9):  # on the sphere, (a, b) = (1 / (1 + m), 6 / (2 + m)) for a multiplier m; here 1
        result = run(scale, 0, np.hypot(0.5, 2))
        assert result.status is Status.CONVERGED
        np.testing.assert_allclose(result.params, [0.5, 2], rtol=1e-4)
    slack = run(1.0, 1, 1e6)
    assert slack.status is Status.CONVERGED
    np.testing.assert_allclose(slack.params, NORMAL, rtol=1e-4)
