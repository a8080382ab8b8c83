import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import theory
from tests.reference import case

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("name", ["estimate_sequence_mu", "estimate_sequence_convex"])
def test_the_sequence_matches_the_reference(name):
    given, expected = case(name)
    f = jaxgd.problems.quadratic(given["H"], given["c"])
    sequence = theory.estimate_sequence(f, given["x0"], L=given["L"], mu=given["mu"], steps=50)
    fields = {"lambda": sequence.lam, "f_x": sequence.value, **sequence._asdict()}
    for t, row in expected["state"].items():
        for field, value in row.items():
            np.testing.assert_allclose(np.asarray(fields[field])[int(t)], value, rtol=1e-9)


@pytest.mark.parametrize(("mu", "gamma0"), [(1, 1), (1, 7), (0, 25), (0, 0.5)])
def test_invariant_certificate_and_rate_hold_at_every_step(mu, gamma0):
    f, t, z = jaxgd.problems.lessard(), np.arange(41), np.linspace(-5, 5, 21)[:, None]
    sequence = theory.estimate_sequence(f, 3.3, L=25, mu=mu, gamma0=gamma0, steps=40)
    _, value, v, gamma, phi_star, lam = map(np.asarray, sequence)
    certificate = np.asarray(sequence.certificate(3.3))
    assert np.all(sequence.slack >= -1e-12) and np.all(value <= certificate + 1e-12)
    assert np.all(certificate[1:] <= (lam * (value[0] + gamma0 * 3.3**2 / 2))[1:] / (1 - lam[1:]))
    assert np.all(lam <= np.minimum((1 - (mu / 25) ** 0.5) ** t, 100 / (10 + t * gamma0**0.5) ** 2) * (1 + 1e-12))
    phi, f_z = phi_star + gamma / 2 * (z - v) ** 2, np.array([[f(point)] for point in z])
    assert np.all(phi <= (1 - lam) * f_z + lam * phi[:, :1] + 1e-10)


def test_it_runs_beside_nag_on_a_pytree():
    def f(p, weight):
        return jnp.sum(jnp.logaddexp(0, 4 * p["w"] - p["b"])) + weight * (p["w"] @ p["w"] + p["b"] ** 2) / 2

    x0, constants = {"w": np.array([1.0, -2.0]), "b": 3}, {"L": 6, "mu": 0.1}
    sequence = theory.estimate_sequence(f, x0, **constants, steps=30, args=(0.1,))
    result = jaxgd.minimize(f, x0, theory.nag(**constants, R=1).optimizer, args=(0.1,), steps=30, record_every=1)
    np.testing.assert_allclose(sequence.value, result.history["value"], rtol=1e-12)
    np.testing.assert_allclose(sequence.x["w"][-1], result.params["w"], rtol=1e-12)


def test_too_small_an_L_breaks_the_invariant():
    assert theory.estimate_sequence(jaxgd.problems.lessard(), 3.3, L=12, mu=1, steps=40).slack.min() < 0


def test_refusals():
    with pytest.raises(ValueError, match="gamma0 must be between"):
        theory.estimate_sequence(jnp.square, 1.0, L=2, mu=1, gamma0=0.5, steps=1)
    lasso = jaxgd.problems.least_squares(np.eye(2), [1, 2], l1=0.1)
    with pytest.raises(ValueError, match="must be smooth"):
        theory.estimate_sequence(lasso, lasso.x0, L=1, steps=1)
