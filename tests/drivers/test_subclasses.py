"""What a user's subclass computes is traced afresh on each call, and compiled again only if it has changed."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import Status, minimize, problems, sweep
from jaxgd.optimizers.momentum import Coefficients, Momentum
from jaxgd.prox import Prox
from tests.drivers.common import X, Y, bowl, compiles_nothing

KNOBS = {}


class Shifted(problems.Loss):
    """(z - y - shift)^2 / 2."""

    smoothness = 1.0

    def target(self, y):
        return y + KNOBS["number"]

    def value(self, z, y):
        return (z[0] - self.target(y)) ** 2 / 2

    def conjugate(self, theta, y):
        return theta[0] * (theta[0] / 2 + self.target(y))

    def curvature(self, theta, y):
        return jnp.ones_like(theta)


class ShiftedByField(Shifted):
    shift: object
    name: str = "a field may hold anything"

    def target(self, y):
        return self.shift(y)


class Ceiling(Prox):
    def __call__(self, params, step=1.0):
        return jnp.minimum(params, KNOBS["number"])


class Inherited(Ceiling):
    side: str = "upper"
    is_on: bool = True

    def __call__(self, params, step=1.0):
        return super().__call__(params, step) if self.is_on and self.side == "upper" else params


class Bowl(jaxgd.Problem):
    size: int

    @property
    def x0(self):
        return jnp.zeros(self.size)

    def smooth(self, params, batch=None):
        return bowl(params[: self.size], KNOBS["number"])


class Stretched(Momentum):
    def coefficients(self, state):
        return Coefficients(stretch=KNOBS["number"])


def ridge(shift, l2=0.1):
    return np.linalg.solve(X.T @ X / len(X) + l2 * np.eye(4), X.T @ (Y + shift) / len(X))


def fit(loss, **options):
    result = minimize(problems.linear_model(loss, X, Y, l2=0.1), **options)
    assert result.status is Status.CONVERGED
    return result.params


def cross_validated():
    loss = ShiftedByField(lambda y: y + KNOBS["number"])
    runs = sweep(problems.linear_model(loss, X, Y), grid={"l2": [0.1, 1.0]}, folds=np.arange(200) % 2)
    return runs.score[0, 0, 0]


def held_out_loss(shift):
    train, test = (X[1::2], Y[1::2] + shift), (X[::2], Y[::2] + shift)
    w = np.linalg.solve(train[0].T @ train[0] / 100 + 0.1 * np.eye(4), train[0].T @ train[1] / 100)
    return np.mean((test[0] @ w - test[1]) ** 2) / 2


# A call, and its answer for a number.
CALLS = {
    "loss": (lambda: fit(Shifted()), ridge),
    "loss under a rule": (lambda: fit(Shifted(), optimizer=jaxgd.gd(0.5), tol=1e-5), ridge),
    "function in a field": (lambda: fit(ShiftedByField(lambda y: y + KNOBS["number"])), ridge),
    "loss in folds": (cross_validated, held_out_loss),
    "prox": (lambda: minimize(bowl, 0.0, args=(9.0,), prox=Ceiling()).params, float),
    "prox in a rule": (
        lambda: minimize(bowl, 0.0, jaxgd.gd(0.5, prox=Inherited()), args=(9.0,), steps=2).params,
        float,
    ),
    "prox in a sweep": (
        lambda: (
            sweep(bowl, 0.0, jaxgd.gd, {"learning_rate": [0.4, 0.5]}, args=(9.0,), prox=Inherited(), steps=2).params
        ),
        float,
    ),
    "problem": (lambda: minimize(Bowl(2)).params, float),
    "rule": (lambda: minimize(bowl, 0.0, Stretched(0.05).transformation(), steps=1).params, lambda number: number / 10),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_a_changed_global_gives_the_fresh_answer(name):
    call, answer = CALLS[name]
    for number in (1.0, 3.0):
        KNOBS["number"] = number
        np.testing.assert_allclose(call(), answer(number), atol=5e-3)
    with compiles_nothing():
        call()


def test_a_changed_class_attribute_is_seen(monkeypatch):
    KNOBS["number"] = 0.0
    problem = problems.linear_model(Shifted(), X, Y, l2=0.1)
    top = np.linalg.eigvalsh(X.T @ X / len(X))[-1]
    for smoothness in (1.0, 5.0):
        monkeypatch.setattr(Shifted, "smoothness", smoothness)
        np.testing.assert_allclose(problem.L, smoothness * top + 0.1, rtol=1e-4)


def test_a_loss_that_has_gone_wrong_is_refused(monkeypatch):
    KNOBS["number"] = 0.0
    problems.linear_model(Shifted(), X, Y)
    monkeypatch.setattr(Shifted, "conjugate", lambda self, theta, y: theta[0] ** 2)
    with pytest.raises(ValueError, match="conjugate does not match"):
        problems.linear_model(Shifted(), X, Y)
