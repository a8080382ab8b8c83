import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import theory

FEW = {"samples": 150}
BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0]
HESSIAN = (BASIS * np.r_[0.5, np.linspace(2, 3, 198), 10]) @ BASIS.T


def bowl(x):
    """Random directions see a curvature near 2.5, and miss both ends of the spectrum."""
    return x @ (HESSIAN @ x) / 2


@pytest.mark.parametrize(
    ("check", "true", "false"),
    [
        (theory.check_smooth, {"L": 10}, {"L": 9.9}),
        (theory.check_strongly_convex, {"mu": 0.5}, {"mu": 0.51}),
        (theory.check_pl, {"mu": 0.5, "minimum": 0}, {"mu": 0.51, "minimum": 0}),
        (theory.check_lipschitz, {"G": 10}, {"G": 4}),
    ],
)
def test_exact_constants_pass_and_wrong_ones_fail_in_many_dimensions(check, true, false):
    assert check(bowl, np.zeros(200), **true, **FEW)
    assert not check(bowl, np.zeros(200), **false, **FEW)


@pytest.mark.parametrize("check", [theory.check_convex, theory.check_jensen])
def test_a_violation_of_convexity_can_be_checked_by_hand(check):
    def f(p, depth):
        return jnp.sum(jnp.abs(p["a"])) + depth * jnp.cos(p["b"])

    x0 = {"a": np.zeros(2), "b": 0}
    assert check(f, x0, args=(-1.0,), **FEW)
    evidence = check(f, x0, args=(5.0,), **FEW)
    *points, w = evidence.violation.values()
    mean = jax.tree.map(lambda *leaves: w @ np.stack(leaves), *points)
    assert f(mean, 5.0) - w @ np.array([f(p, 5.0) for p in points]) == pytest.approx(evidence.excess, abs=1e-5)
    assert evidence.excess > 0.01 and "fails by" in repr(evidence)


def test_lessards_function_is_only_as_convex_as_its_flat_stretch(x64):
    f = jaxgd.problems.lessard()
    assert theory.check_strongly_convex(f, f.x0, mu=1, radius=5, **FEW)
    x, y = sorted(theory.check_strongly_convex(f, f.x0, mu=2, radius=5, **FEW).violation.values())
    assert x < 2 and y > 1


def test_pl_holds_without_convexity():
    def f(x):
        return x**2 + 3 * jnp.sin(x) ** 2

    assert theory.check_pl(f, 0.0, mu=1 / 32, minimum=0, radius=10, **FEW)
    assert not theory.check_convex(f, 0.0, radius=10, **FEW)


def test_subgradients_at_a_kink():
    def f(x):
        return jnp.sum(jnp.abs(x))

    assert theory.check_subgradient(f, [0, 2], [-1, 1], **FEW)
    y = theory.check_subgradient(f, [0, 2], [1.2, 1], **FEW).violation["y"]
    assert f(y) < 2 + 1.2 * y[0] + (y[1] - 2)


@pytest.mark.parametrize(
    ("f", "x0", "curvature"),
    [
        (lambda x: 1e6 + x @ x, [0.0, 0.0], 2),
        (lambda x: (x - 1e3) @ (x - 1e3), [1e3, 1e3], 2),
        (lambda x: x @ x - 200 * x.sum() + 2e4, [100.0, 100.0], 2),
        (lambda x: 1e-20 * x @ x, [0.0, 0.0], 2e-20),
    ],
)
def test_rounding_in_float32_is_no_violation(f, x0, curvature):
    assert theory.check_smooth(f, x0, L=curvature, **FEW)


def test_points_outside_the_domain_are_skipped_and_passing_claims_little():
    evidence = theory.check_convex(lambda x: -jnp.log(x), 0.5, **FEW)
    assert evidence and 50 < evidence.samples < 150
    assert "evidence, not proof" in repr(evidence)


def test_constants_of_a_quadratic_and_of_a_saddle():
    assert theory.estimate_constants(bowl, np.ones(200), iterations=30) == pytest.approx((10, 0.5), rel=1e-5)
    assert theory.estimate_constants(lambda x: x[0] ** 2 - 3 * x[1] ** 2, [0, 0]) == pytest.approx((6, -6))
    assert theory.estimate_constants(jnp.sum, [0, 0]) == (0, 0)


def test_the_smoothness_of_logistic_regression_is_attained_at_zero(x64):
    X, y = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % 2
    problem, spectrum = jaxgd.problems.logistic(X, y, l2=0.1), np.linalg.eigvalsh(X.T @ X / 30)
    L, mu = theory.estimate_constants(problem, problem.x0, radius=0)
    assert (mu, L) == pytest.approx(spectrum[[0, -1]] / 4 + 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: theory.check_convex(jnp.log, -5.0, samples=5), "not finite at any sample"),
        (lambda: theory.estimate_constants(jnp.sqrt, -5.0), "not finite at any sample"),
        (lambda: theory.check_convex(jnp.sin, [0.0, 1.0]), "scalar"),
        (lambda: theory.check_convex(jnp.sin, 0.0, radius=0), "radius"),
        (lambda: theory.check_convex(jnp.sin, 1j), "x0 must"),
        (lambda: theory.check_convex(jnp.sin, {}), "x0 must"),
        (lambda: theory.check_smooth(jnp.sin, 0.0, L=-1), "L must"),
        (lambda: theory.check_subgradient(jnp.sum, [0, 0], 1.0), "shape of x0"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
