"""CONVERGED in float32 is true: SciPy in float64 finds nothing much lower nearby. What is out of reach warns."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import ConvergenceWarning, Status, minimize
from tests.solvers import fits

SEEDS = range(6)
MUCH = 1e-3  # of the value
QUICK = "ten peaks", "mixed effects", "a small softmax", "a quadratic over five years"


def cases(kinds):
    return [
        pytest.param(draw, id=name, marks=() if name in QUICK else pytest.mark.slow) for name, draw in kinds.items()
    ]


@pytest.mark.parametrize("draw", cases(fits.SOLVABLE))
def test_an_ordinary_fit_converges_to_a_minimum(draw):
    for fit in map(draw, SEEDS):
        result = fit.solve()
        assert result.status is Status.CONVERGED
        assert fit.excess(result.params) < MUCH


@pytest.mark.parametrize("draw", cases(fits.AT_THE_LIMIT))
def test_a_fit_at_the_limit_of_the_precision_is_right_or_names_the_cause(draw, recwarn):
    for fit in map(draw, SEEDS):
        result = fit.solve()
        if result.status is Status.CONVERGED:
            assert fit.excess(result.params) < MUCH
        else:
            assert "nearly collinear" in str(recwarn.pop(ConvergenceWarning).message)


def decay(p, t, y):
    return jnp.mean((p["a"] * jnp.exp(-p["b"] * t) + p["c"] - y) ** 2)


def test_a_variable_that_has_no_effect_is_moved_to_where_it_has_one_or_is_named():
    def fit(first_time, height):
        t = np.linspace(first_time, 5000, 100)
        return minimize(decay, dict.fromkeys("abc", 1.0), args=(t, height * np.exp(-t / 1000) + 2))

    for first_time in (0, 50):
        np.testing.assert_allclose(list(fit(first_time, 5).params.values()), [5, 1e-3, 2], rtol=1e-4)
    with pytest.warns(ConvergenceWarning, match=r"params\['b'\] has no effect"):
        assert fit(50, -5).status is Status.STALLED


@pytest.mark.slow
def test_a_gain_beside_a_stiff_variable_is_not_taken_for_its_rounding():
    def giant(x):
        return 1 + (x[0] - 1e6) ** 2 + 1e-3 * (x[1] - 5) ** 2

    with pytest.warns(ConvergenceWarning):  # its steps are too short to move the second variable
        assert minimize(giant, [1e6, 1.0], jaxgd.gd(1e-9)).status is Status.STALLED


@pytest.mark.parametrize("size", [5, 100])
@pytest.mark.slow
def test_neither_a_vertex_nor_a_rayleigh_quotient_has_lost_digits(size):
    vertex = minimize(lambda x: jnp.sum((x - 2) ** 2), np.zeros(size), prox=jaxgd.prox.box(-1, 1))
    assert (vertex.status, vertex.value) == (Status.CONVERGED, size)
    B = np.random.default_rng(0).normal(size=(size, size))
    A = B @ B.T / size + np.eye(size)
    lowest = minimize(lambda x: x @ (A @ x) / (x @ x), np.ones(size))
    assert lowest.status is Status.CONVERGED
    np.testing.assert_allclose(lowest.value, np.linalg.eigvalsh(A)[0], rtol=1e-5)


@pytest.mark.slow
def test_a_run_that_leaves_a_plateau_saves_the_rows_of_the_whole_run(tmp_path):
    t = np.linspace(0, 5000, 100)
    fit = functools.partial(minimize, decay, dict.fromkeys("abc", 1.0), args=(t, 5 * np.exp(-t / 1000) + 2))
    whole = fit(checkpoint=jaxgd.Checkpoint(tmp_path, every=1, keep=None))
    for step in range(1, whole.steps):
        np.testing.assert_array_equal(
            jaxgd.load(tmp_path, step=step).history["value"], whole.history["value"][: step + 1]
        )


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.slow
def test_a_flat_minimum_converges_and_a_flat_start_at_zero_is_left(size):
    flat = minimize(lambda x: jnp.sum(jnp.maximum(jnp.abs(x) - 1, 0) ** 2), np.linspace(3, 0.5, size))
    product = minimize(lambda x: (x[0] * x[1] * x[2] - 1) ** 2, np.zeros(size))
    for result in (flat, product):
        assert result.status is Status.CONVERGED
        assert result.value < 1e-10
