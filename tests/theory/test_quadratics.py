import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import theory
from tests.reference import case

pytestmark = pytest.mark.usefixtures("x64")
GIVEN, EXPECTED = case("modes")
E, ETA, VARIANCE = np.array(GIVEN["eigenvalues"], float), GIVEN["eta"], GIVEN["noise_var"]
MOMENTUM = {"gd": 0.0, "heavy_ball": GIVEN["beta"], "nag": GIVEN["beta"]}
methods = pytest.mark.parametrize("method", MOMENTUM)


def rule(method, eta, beta):
    return jaxgd.gd(eta) if method == "gd" else getattr(jaxgd, method)(eta, beta)


def bowl(x):
    return E @ x**2 / 2


@methods
def test_radius_and_noise_ball_match_the_reference(method):
    setting, expected = (method, E, ETA, MOMENTUM[method]), EXPECTED[method]
    assert theory.spectral_radius(*setting) == pytest.approx(expected["spectral_radius"], rel=1e-12)
    assert theory.noise_ball(*setting, variance=VARIANCE) == pytest.approx(expected["stationary_gap"], rel=1e-12)


@methods
def test_a_run_follows_its_modes_and_contracts_at_the_spectral_radius(method):
    def keep_x(x):
        return {"x": x}

    for eta, beta in [(ETA, MOMENTUM[method]), theory.best_tuning(method, L=25, mu=1)[:2]]:
        history = jaxgd.minimize(
            bowl, np.ones(3), rule(method, eta, beta), steps=400, record=keep_x, record_every=1
        ).history
        path = np.asarray(history["x"])
        np.testing.assert_allclose(path, theory.mode_paths(method, E, eta, beta, steps=400), atol=1e-12)
        rate = (np.linalg.norm(path[400]) / np.linalg.norm(path[300])) ** (1 / 100)
        assert rate == pytest.approx(theory.spectral_radius(method, E, eta, beta), rel=4e-3)  # a double root adds 4/3


@methods
def test_no_setting_beats_the_best_tuning(method):
    best, spectrum = theory.best_tuning(method, L=25, mu=1), np.linspace(1, 25, 13)
    assert theory.spectral_radius(method, spectrum, *best[:2]) == pytest.approx(best.spectral_radius, rel=1e-7)
    momenta = 0.0 if method == "gd" else np.linspace(0, 0.99, 200)
    radii = theory.spectral_radius(method, spectrum, np.linspace(0, 0.2, 400)[:, None], momenta)
    assert best.spectral_radius <= radii.min() < best.spectral_radius + 0.01


@pytest.mark.parametrize("method", ["heavy_ball", "nag"])
def test_a_sweep_diverges_just_beyond_the_predicted_edge(method):
    etas, betas = np.linspace(0.011, 0.17, 12), np.array([0, 0.3, 0.6, 0.9])
    grid = {"learning_rate": etas, "momentum": betas}
    runs = jaxgd.sweep(bowl, np.ones(3), getattr(jaxgd, method), grid, steps=2000)
    unstable = etas[:, None] > theory.stability_edge(method, betas, L=25)
    np.testing.assert_array_equal(runs.status[..., 0] == jaxgd.Status.DIVERGED, unstable)
    np.testing.assert_array_equal(theory.spectral_radius(method, E, etas[:, None], betas) > 1, unstable)
    np.testing.assert_array_equal(np.isinf(theory.noise_ball(method, E, etas[:, None], betas, variance=1)), unstable)


@methods
def test_the_measured_noise_ball_matches(method):
    """2000 independent copies of the problem, side by side; `value` would include the noise, so it is not used."""
    variance = VARIANCE * np.array([1, 2, 3])

    def f(x, noise):
        return jnp.sum(E * x**2 / 2 + noise[0] * x)

    def draw(key):
        return np.sqrt(variance) * jax.random.rademacher(key, (1, 2000, 3), float)

    x = jaxgd.minimize(f, np.zeros((2000, 3)), rule(method, ETA, MOMENTUM[method]), data=draw, steps=150).params
    predicted = theory.noise_ball(method, E, ETA, MOMENTUM[method], variance=variance)
    assert np.mean(np.asarray(x) ** 2 @ E) / 2 == pytest.approx(predicted, rel=0.06)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: theory.spectral_radius("adam", E, 0.1), "method must be one of"),
        (lambda: theory.spectral_radius("gd", E, 0.1, 0.5), "0 for 'gd'"),
        (lambda: theory.spectral_radius("nag", E, 0.1, 1.0), r"\[0, 1\)"),
        (lambda: theory.spectral_radius("gd", np.eye(2), 0.1), "eigvalsh"),
        (lambda: theory.mode_paths("gd", [-1], 0.1, steps=1), "eigenvalues"),
        (lambda: theory.best_tuning("nag", L=1, mu=0), "mu"),
        (lambda: theory.noise_ball("gd", E, 0.01, variance=[1, 2]), "one per eigenvalue"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
