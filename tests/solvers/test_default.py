"""The default method on bare functions, and proxes through the driver."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.linear_model import Lasso

import jaxgd
from jaxgd import Status, minimize, prox
from tests.drivers.common import DATA, W0, X, Y, bowl, squares

LASSO = Lasso(0.3, fit_intercept=False, tol=1e-12).fit(X.astype(float), Y).coef_


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rosenbrock_from_many_starts(dtype, x64):
    for x0 in [[-1.2, 1], *np.random.default_rng(0).uniform(-5, 5, (10, 2))]:
        result = minimize(rosenbrock, np.array(x0, dtype))
        assert result.status is Status.CONVERGED
        np.testing.assert_allclose(result.params, 1, atol=3e-3 if dtype is np.float32 else 1e-7)


@pytest.mark.parametrize("optimizer", [None, jaxgd.gd(jaxgd.backtracking()), jaxgd.nag(jaxgd.backtracking())])
def test_nan_trial_is_a_rejection(optimizer):
    def f(x):
        return 10 * (x - jnp.log(x))

    for x0 in (5.0, 7.3, 1000.0):
        assert minimize(f, x0, optimizer, tol=1e-4).params == pytest.approx(1, abs=1e-4)


def test_a_start_with_a_huge_gradient():
    assert minimize(jnp.cosh, 50.0).params == pytest.approx(0, abs=1e-4)


def test_noisy_default_stays_feasible():
    result = minimize(squares, W0 + 1, data=DATA, batch_size=8, prox=prox.box(0, 0.5), steps=2000)
    assert 0 <= result.params.min() < result.params.max() <= 0.5


def test_an_infeasible_start_does_not_loosen_the_default_tol():
    d = np.linspace(1, 16, 20) * 1e-7
    result = minimize(lambda w: d @ w**2, np.zeros(20), prox=prox.simplex())
    np.testing.assert_allclose(result.params, (1 / d) / (1 / d).sum(), atol=1e-4)


def test_any_scale_and_offset(x64):
    def f(x, scale, offset):
        return scale * (jnp.array([1, 10, 300]) @ (x - 1) ** 2 + offset)

    for args in ((1e-12, 0.0), (1e4, 0.0), (1.0, 1e9)):
        np.testing.assert_allclose(minimize(f, np.zeros(3), args=args).params, 1, atol=1e-6)


@pytest.mark.parametrize("f", [lambda x: jnp.abs(x - 0.3) + 0.5 * x, lambda x: x])
def test_says_when_it_cannot(f):
    with pytest.warns(jaxgd.ConvergenceWarning):
        assert minimize(f, 1.0, steps=5000, tol=1e-4).status in (Status.STALLED, Status.OUT_OF_STEPS)


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        jaxgd.sgd(0.5),
        jaxgd.heavy_ball(0.5, 0.5),
        jaxgd.nag(0.5, prox=prox.l1(0.3)),
        optax.chain(optax.identity(), jaxgd.gd(0.5, prox=prox.l1(0.3))),
    ],
)
def test_lasso_matches_scikit_learn(optimizer):
    result = minimize(squares, W0, optimizer, data=DATA, prox=prox.l1(0.3), tol=1e-5)
    np.testing.assert_allclose(result.params, LASSO, atol=1e-4)
    assert result.params[2] == 0
    assert result.value == pytest.approx(float(squares(LASSO, DATA)) + 0.3 * np.abs(LASSO).sum(), rel=1e-5)


def test_proximal_sgd_and_a_differentiated_penalty():
    rate = jaxgd.schedules.inverse_sqrt(0.3)
    for optimizer in (jaxgd.averaged(jaxgd.sgd(rate), jaxgd.schedules.polynomial_weights()), jaxgd.sgd(rate, 0.5)):
        result = minimize(squares, W0, optimizer, data=DATA, batch_size=32, prox=prox.l1(0.3), steps=5000)
        np.testing.assert_allclose(result.params, LASSO, atol=0.05)


def test_nonnegative_least_squares_matches_scipy():
    result = minimize(squares, W0 - 1, data=DATA, prox=prox.nonnegative())
    np.testing.assert_allclose(result.params, scipy.optimize.nnls(X, Y)[0], atol=1e-4)


@pytest.mark.parametrize("optimizer", [None, jaxgd.mirror_descent(0.5)])
def test_simplex(optimizer):
    center = np.array([0.4, 0.3, -0.4, 0.5])
    result = minimize(bowl, np.full(4, 0.25), optimizer, args=(center,), prox=prox.simplex(), tol=1e-5)
    np.testing.assert_allclose(result.params, [1 / 3, 7 / 30, 0, 13 / 30], atol=1e-4)


def test_custom_prox():
    result = minimize(bowl, np.zeros(2), args=(np.array([3.0, 0.5]),), prox=lambda x, step: jnp.clip(x, 0, 1))
    np.testing.assert_allclose(result.params, [1, 0.5], atol=1e-5)


def test_best_iterate_ranks_by_the_whole_objective_under_minibatches():
    problem, optimizer = jaxgd.problems.hinge(X, np.sign(Y), l1=0.01), jaxgd.gd(0.5)
    options = {"batch_size": 4, "steps": 100, "record_every": 1}
    values = minimize(problem, None, optimizer, **options).history["value"]
    best = minimize(problem, None, jaxgd.best_iterate(optimizer), **options)
    assert best.value == pytest.approx(values[:-1].min(), rel=1e-5)
    assert best.value < values[-1]
