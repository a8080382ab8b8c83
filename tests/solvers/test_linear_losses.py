"""Poisson, Huber and a user's own loss, on real tables as they come."""

import functools

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import statsmodels.api as sm
from sklearn import datasets

import jaxgd
from jaxgd import problems
from tests.problems.numpy_models import objective

HEALTH = sm.datasets.randhie.load_pandas()
VISITS = HEALTH.exog.to_numpy()[::20], HEALTH.endog.to_numpy()[::20]
DIABETES = datasets.load_diabetes(return_X_y=True, scaled=False)


def by_cvxpy(loss, X, weights, l1, l2):
    w = cp.Variable(X.shape[1])
    b = cp.Variable()
    penalty = cp.sum(cp.multiply(l1, cp.abs(w)) + cp.multiply(l2 / 2, w**2))
    cp.Problem(cp.Minimize(weights / weights.sum() @ loss(X @ w + b) + penalty)).solve(cp.CLARABEL)
    return np.r_[w.value, b.value]


def test_poisson_matches_statsmodels(x64):
    X, y = VISITS
    weights = np.arange(len(y)) % 3 + 1
    reference = sm.GLM(y, np.c_[X, np.ones(len(y))], sm.families.Poisson(), freq_weights=weights).fit(tol=1e-13)
    result = jaxgd.minimize(problems.poisson(X, y, intercept=True, sample_weight=weights))
    np.testing.assert_allclose(result.params, reference.params, rtol=1e-7)

    with pytest.warns(jaxgd.ConvergenceWarning, match="no minimiser"):
        jaxgd.minimize(problems.poisson(X, y * (X[:, -1] == 0), intercept=True, sample_weight=weights))


@pytest.mark.parametrize("unit", [1, 1000])
def test_sparse_poisson_matches_cvxpy(unit):
    X, y = VISITS
    weights = np.arange(len(y)) % 3
    reference = by_cvxpy(lambda z: cp.exp(z) - cp.multiply(y, z), X, weights, 0.05, 0.0)
    reference[-1] += np.log(unit)
    options = {"l1": 0.05 * unit, "intercept": True, "sample_weight": weights}
    result = jaxgd.minimize(problems.poisson(scipy.sparse.csr_array(X), unit * y, **options))
    least = objective("poisson", X, unit * y, reference, **options)
    assert least < 0
    assert objective("poisson", X, unit * y, result.params, **options) - least <= result.gap < 1e-5 * abs(least)
    np.testing.assert_array_equal(result.params == 0, np.abs(reference) < 1e-6)


@pytest.mark.parametrize("delta", [30.0, 1.0, 1e-3])
def test_huber_with_a_penalty_for_each_feature_matches_cvxpy(delta):
    X, y = DIABETES
    weights = np.arange(len(y)) % 3 + 1
    l1 = delta * np.tile([0, 0.2], 5)
    l2 = delta * np.tile([0.01, 0], 5)
    reference = by_cvxpy(lambda z: cp.huber(z - y, delta) / 2 / delta, X, weights, l1 / delta, l2 / delta)
    result = jaxgd.minimize(problems.huber(X, y, delta, l1=l1, l2=l2, intercept=True, sample_weight=weights))

    def value(params):
        params = np.asarray(params, float)
        losses = scipy.special.huber(delta, X @ params[:-1] + params[-1] - y)
        return np.average(losses, weights=weights) + l1 @ np.abs(params[:-1]) + l2 @ params[:-1] ** 2 / 2

    assert value(result.params) - value(reference) <= result.gap < 1e-5 * value(reference)


class Gamma(problems.Loss):
    """z + y exp(-z), for a positive y of mean exp(z)."""

    def value(self, z, y):
        return z[0] + y * jnp.exp(-z[0])

    def conjugate(self, theta, y):
        ratio = 1 - theta[0]
        return ratio * (jnp.log(ratio / y) - 1)

    def curvature(self, theta, y):
        return 1 - theta


def test_a_loss_of_the_users_own_whose_values_are_negative():
    X, y = DIABETES
    y = y / 1000
    reference = sm.GLM(y, np.c_[X, np.ones(len(y))], sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-12)
    z = np.log(reference.fittedvalues)
    least = np.mean(z + y * np.exp(-z))
    result = jaxgd.minimize(problems.linear_model(Gamma(), X, y, l2=1e-6, intercept=True))
    assert least < 0
    assert abs(result.value - least) < 1e-6 and result.gap < 1e-4


class WrongConjugate(Gamma):
    def conjugate(self, theta, y):
        return -super().conjugate(theta, y)


class WrongCurvature(Gamma):
    def curvature(self, theta, y):
        return jnp.ones_like(theta)


class WrongShape(Gamma):
    def value(self, z, y):
        return z + y * jnp.exp(-z)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (WrongConjugate(), "conjugate does not match"),
        (WrongCurvature(), "curvature does not match"),
        (WrongShape(), r"value must return shape \(rows,\)"),
        (Gamma, "must be an instance"),
    ],
)
def test_a_faulty_loss_is_refused(loss, message):
    with pytest.raises((ValueError, TypeError), match=message):
        problems.linear_model(loss, *DIABETES)


@pytest.mark.parametrize("delta", [3e7, None])
def test_millisecond_timestamps_as_feature_and_target(delta):
    """One clock against another, over a year. A delta of None is least squares."""
    rng = np.random.default_rng(0)
    ours = 1.7e12 + rng.uniform(0, 3e10, 500)
    theirs = ours + 3e7 * rng.standard_t(2, 500)
    make = problems.least_squares if delta is None else functools.partial(problems.huber, delta=delta)
    result = jaxgd.minimize(make(ours[:, None], theirs, intercept=True))

    def residuals(p):
        return (p[0] * (ours - 1.7e12) - (theirs - 1.7e12)) / 3e7 + p[1]

    loss = "linear" if delta is None else "huber"
    reference = scipy.optimize.least_squares(residuals, [1, 0], loss=loss, x_scale="jac")
    assert result.status is jaxgd.Status.CONVERGED
    np.testing.assert_allclose(result.value, reference.cost * 3e7**2 / 500, rtol=1e-4)
    np.testing.assert_allclose(result.params[0], reference.x[0], rtol=1e-4)
