from fractions import Fraction

import jax
import numpy as np
import pytest

import jaxgd
from jaxgd import theory
from jaxgd.problems import lessard, worst_case
from tests.reference import case

pytestmark = pytest.mark.usefixtures("x64")


def keep_x(x):
    return {"x": x}


def path(optimizer, x0=None):
    return np.asarray(jaxgd.minimize(lessard(), x0, optimizer, steps=150, record=keep_x, record_every=1).history["x"])


def test_the_family_matches_the_reference():
    given, expected = case("lessard_family")
    f = lessard(given["omega"], given["eps"])
    values, slopes = jax.vmap(jax.value_and_grad(f))(np.array(given["x"]))
    np.testing.assert_allclose([values, slopes], [expected["f"], expected["grad"]], rtol=1e-14)
    assert (f.L, f.mu, f.R, f.minimum, lessard(4, 0).mu) == pytest.approx((25, 4, 3.3, 0, 25))


def test_heavy_ball_falls_into_the_cycle_from_some_starts_only():
    cycle, t = np.array([float(Fraction(c)) for c in case("lessard")[1]["cycle_exact"]]), np.arange(151)
    polyak = theory.heavy_ball(L=25, mu=1, R=3.3).optimizer
    np.testing.assert_allclose(path(polyak), cycle[t % 3] + (-2 / 3) ** t * (6501 / 2450 - 39 / 70 * t), rtol=1e-11)
    assert abs(path(polyak, 3.0)[-1]) < 1e-12


@pytest.mark.parametrize("theorem", [theory.nag, theory.triple_momentum])
def test_methods_with_a_theorem_converge_where_heavy_ball_cycles(theorem):
    assert abs(path(theorem(L=25, mu=1, R=3.3).optimizer)[-1]) < 1e-12


def test_a_sweep_covers_the_family():
    grid = {"learning_rate": [1 / 9], "momentum": [4 / 9], "width": [0.0, 1.0]}
    smooth, cycling = jaxgd.sweep(lessard(), None, jaxgd.heavy_ball, grid, steps=150).gap.ravel()
    assert smooth < 1e-12 and cycling == pytest.approx(float(Fraction(case("lessard")[1]["f_on_cycle_exact"][0])))


def test_the_worst_case_matches_the_reference():
    given, expected = case("worst_case_quadratic")
    f = worst_case(given["d"], given["L"])
    np.testing.assert_allclose(f.solution, expected["x_star"])
    np.testing.assert_allclose([f.minimum, f.R**2], [expected["f_star"], expected["R_squared"]])
    np.testing.assert_allclose(f.lower_bound([1, 2, 3]), list(expected["least_gap"].values()))


@pytest.mark.parametrize("mu", [0.0, 0.3, 4.0])
def test_the_worst_case_has_the_constants_solution_and_gap_that_it_claims(mu):
    f, x = worst_case(6, 4, mu), np.random.default_rng(0).normal(size=6)
    spectrum = np.linalg.eigvalsh(jax.jit(jax.hessian(f.smooth))(x))
    assert mu - 1e-12 <= spectrum[0] and spectrum[-1] <= 4 + 1e-12
    np.testing.assert_allclose(f.evaluate(f.solution)[1], 0, atol=1e-14)
    assert f.evaluate(x)[2] == pytest.approx(f(x) - f.minimum)


@pytest.mark.parametrize(
    ("theorem", "mu"), [(theory.nag, 0), (theory.ogm, 0), (theory.nag, 0.01), (theory.triple_momentum, 0.01)]
)
def test_runs_stay_between_the_lower_bound_and_their_guarantee(theorem, mu):
    f, t = worst_case(101, 1.0, mu), np.arange(51)
    guarantee = theorem(L=f.L, R=f.R, **({"mu": mu} if mu else {}))
    gaps = jaxgd.minimize(f, None, guarantee.optimizer, steps=50, record_every=1).history["value"] - f.minimum
    assert np.all(f.lower_bound(t) <= gaps + 1e-15) and np.all(gaps <= guarantee.bound(t))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lessard(0), "curvature"),
        (lambda: lessard(26), "curvature"),
        (lambda: lessard(width=-1), "width"),
        (lambda: lessard(np.ones(2)), "one number"),
        (lambda: worst_case(0, 1), "dim"),
        (lambda: worst_case(3, -1), "L"),
        (lambda: worst_case(3, 1, 2), "at most L"),
        (lambda: worst_case(3, 1)(np.zeros(4)), r"shape \(3,\)"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
