"""The gap is never below the true one, at any point, and it closes at the minimiser."""

import jax
import numpy as np
import pytest

from jaxgd import problems
from tests.problems.numpy_models import minimiser, objective, sample
from tests.reference import case

MODELS = [
    ("least_squares", 0, True),
    ("logistic", 2, False),
    ("logistic", 2, True),
    ("logistic", 3, True),
    ("hinge", 2, True),
]


@jax.jit
def values_and_gaps(problem, l1, points):
    problem = problem.with_keywords(l1=l1)
    return jax.vmap(lambda x: (problem(x), problem.evaluate(x)[2]))(points)


@pytest.mark.parametrize(("loss", "classes", "intercept"), MODELS)
def test_in_float32_against_the_float64_problem(loss, classes, intercept):
    rng = np.random.default_rng(classes)
    for l2, l1 in [(0.1, 0.0), (1e-3, 0.0), (30.0, 0.0), (0.0, 0.02), (0.0, 5.0), (0.05, 0.05)] * 2:
        X, y = sample(loss, rng, classes=classes)
        options = {"l2": l2, "l1": l1, "intercept": intercept, "sample_weight": rng.exponential(size=len(y))}
        best = minimiser(loss, X, y, **options)
        sizes = np.r_[0, np.logspace(-7, 2, 39)]
        points = np.array([best + size * rng.standard_normal(best.shape) for size in sizes] + [0 * best], np.float32)
        problem = getattr(problems, loss)(X, y, **options | {"l1": 0.0})
        values, gaps = np.asarray(values_and_gaps(problem, l1, points), float)
        exact, least = [objective(loss, X, y, x, **options) for x in points], objective(loss, X, y, best, **options)
        np.testing.assert_allclose(values, exact, rtol=1e-5)
        assert np.all(gaps >= np.maximum(values, exact) - least)
        assert np.all(np.isfinite(gaps))
        assert gaps[0] < (0.03 if loss == "hinge" else 3e-4) * least


def test_the_reference_values(x64):
    inputs, expected = case("logistic")
    A, b, lam, x = (np.array(inputs[name]) for name in ("A", "b", "lam", "x"))
    ridge, lasso = problems.logistic(A, b, l2=2 * lam), problems.logistic(A, b, l1=lam)
    value, grad, gap = jax.jit(lambda p: p.evaluate(x))(lasso)
    np.testing.assert_allclose(grad, expected["grad_l"])
    got = {"l": value, "l1_duality_gap": gap, "l2_L_tight": ridge.L, "l2_mu": ridge.mu, "l1_R": lasso.R}
    for name, number in (got | {"l1_G_tight": lasso.G, "l2_value": jax.jit(lambda p: p(x))(ridge)}).items():
        assert number == pytest.approx(expected[name], rel=1e-6), name


def test_no_penalty_gives_no_certificate():
    problem = problems.logistic([[1.0], [-1.0]], [1, 0])
    assert not problem.certified
    assert jax.jit(lambda p: p.evaluate(p.x0 + 50)[2])(problem) == np.inf


def test_accelerators_are_asked_for_full_precision(monkeypatch):
    problem = problems.logistic(*sample("logistic", np.random.default_rng(0), classes=3), l2=0.1, intercept=True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    text = str(jax.make_jaxpr(lambda p: p.evaluate(p.x0))(problem))
    assert text.count("precision=(Precision.HIGHEST, Precision.HIGHEST)") == text.count("dot_general") > 0
