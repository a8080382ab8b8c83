"""Curve fits and likelihoods as users write them, drawn from a seed; and SciPy's opinion of a point, in float64."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgd


class Fit(NamedTuple):
    f: Callable  # of the parameters and the `data`
    x0: Any
    data: tuple
    bounds: tuple | None = None

    def solve(self):
        box = self.bounds and jaxgd.prox.box(*(np.array(side, float) for side in self.bounds))
        return jaxgd.minimize(self.f, np.array(self.x0, float), args=self.data, prox=box)

    def excess(self, x):
        """The share of the value at x that L-BFGS-B can still gain, in variables that the Hessian whitens."""
        as_solved = [np.asarray(column, x.dtype).astype(float) for column in self.data]
        x = np.asarray(x, float)
        with jax.enable_x64(True):
            value_and_grad, hessian = _derivatives(self.f)
            first = float(value_and_grad(x, *as_solved)[0])
            H = np.asarray(hessian(x, *as_solved))
            scale = np.where(np.abs(np.diag(H)) > 1e-30, np.abs(np.diag(H)), 1) ** -0.5
            basis = np.diag(scale)
            bounds = self.bounds and scipy.optimize.Bounds(*((side - x) / scale for side in np.array(self.bounds)))
            if bounds is None:
                values, vectors = np.linalg.eigh(basis @ H @ basis)
                basis = basis @ vectors / np.sqrt(np.maximum(np.abs(values), 1e-14))
            unit = max(abs(first), 1e-30) ** 0.5 / 100  # of the first step

            def both(u):
                value, grad = value_and_grad(x + unit * basis @ u, *as_solved)
                return float(value) / unit**2, np.asarray(grad) @ basis / unit

            bounds = bounds and scipy.optimize.Bounds(bounds.lb / unit, bounds.ub / unit)
            options = {"ftol": 0, "gtol": 0, "maxiter": 200}
            found = np.errstate(all="ignore")(scipy.optimize.minimize)(
                both, 0 * x, jac=True, method="L-BFGS-B", bounds=bounds, options=options
            )
        return (first - found.fun * unit**2) / abs(first)


@functools.cache
def _derivatives(f):
    return jax.jit(jax.value_and_grad(f)), jax.jit(jax.hessian(f))


def misfit(model):
    return lambda p, x, y: jnp.mean((model(p, x) - y) ** 2)


def _peaks(p, x):
    height, centre, width = p[2:].reshape(3, -1)
    return p[0] + p[1] * x + jnp.exp(-(((x[:, None] - centre) / width) ** 2) / 2) @ height


MODELS = {
    "peaks": _peaks,
    "polynomial": jnp.polyval,
    "table": lambda p, X: X @ p,
    "decay": lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2],
    "growth": lambda p, t: p[0] / (1 + jnp.exp(-p[1] * (t - p[2]))),
    "saturation": lambda p, s: p[0] * s / (p[1] + s),
    "power": lambda p, x: p[0] * x ** p[1] + p[2],
}
MISFITS = {name: misfit(model) for name, model in MODELS.items()}


def _noisy(rng, y):
    return y + 10 ** rng.uniform(-3, -1) * np.std(y) * rng.normal(size=len(y))


def _curve(rng, name, x, truth, x0, bounds=None):
    with jax.enable_x64(True):
        y = np.asarray(MODELS[name](jnp.array(truth), jnp.array(x)))
    return Fit(MISFITS[name], x0, (x, _noisy(rng, y)), bounds)


def peaks(rng, count=10, is_bounded=False):
    """On a sloping baseline, far from x = 0."""
    end = 1500 + 20 * max(count, 10)
    centres = np.linspace(1515, end - 15, count) + 2 * rng.normal(size=count)
    truth = np.r_[-12, 0.01, rng.uniform(1, 5, count), centres, rng.uniform(2, 4, count)]
    x0 = np.r_[0, 0, np.full(count, 2), centres + rng.normal(size=count), np.full(count, 3)]
    sides = [np.repeat(side, [2, count, count, count]) for side in ([-np.inf, 0, 1500, 0.5], [np.inf, 50, end, 20])]
    return _curve(rng, "peaks", np.linspace(1500, end, 600), truth, x0, sides if is_bounded else None)


def polynomial(rng, degree, years, others=None):
    """In the year. With `others`, it is a table of the powers beside so many ordinary columns."""
    t = np.linspace(2020 - years, 2020, 200)
    y = np.polyval(rng.choice([-1, 1], degree + 1) * rng.uniform(0.5, 2, degree + 1), (t - t.mean()) / t.std())
    if others is None:
        return Fit(MISFITS["polynomial"], np.zeros(degree + 1), (t, _noisy(rng, y)))
    X = np.c_[np.vander(t, degree + 1), rng.normal(size=(200, others))]
    return Fit(MISFITS["table"], np.zeros(X.shape[1]), (X, _noisy(rng, y + X[:, degree + 1 :].sum(1))))


def decay(rng):
    t = np.linspace(rng.choice([0, 1, 10, 50]), 5000, 100)
    return _curve(rng, "decay", t, [rng.uniform(2, 9), 1 / rng.uniform(300, 2000), 2], [1, 1, 1])


def growth(rng):
    truth = [10 ** rng.uniform(2, 6), rng.uniform(0.1, 0.3), rng.uniform(1990, 2005)]
    return _curve(rng, "growth", np.arange(1970.0, 2025), truth, [truth[0] / 2, 1, 2000])


def saturation(rng):
    half = 10 ** rng.uniform(-6, 3)
    return _curve(rng, "saturation", half * np.geomspace(0.1, 20, 30), [10 ** rng.uniform(-3, 3), half], [1, 1])


def power(rng):
    return _curve(rng, "power", np.geomspace(10, 1e4, 60), [rng.uniform(1, 50), rng.uniform(0.3, 1.5), 7], [1, 1, 0])


def _weibull(p, t):
    shape, scale = p
    return jnp.mean((t / scale) ** shape - jnp.log(shape / scale) - (shape - 1) * jnp.log(t / scale))


def weibull(rng):
    lives = 10 ** rng.uniform(0, 5) * rng.weibull(rng.uniform(0.7, 3), 300)
    return Fit(_weibull, [1, 1], (lives,), ([1e-3, 1e-3], [np.inf, np.inf]))


def _student(p, x):
    return -jnp.mean(jax.scipy.stats.t.logpdf(x, jnp.exp(p[2]), p[0], jnp.exp(p[1])))


def student(rng):
    return Fit(_student, [0, 0, 1], (10 ** rng.uniform(-2, 4) * (5 + rng.standard_t(4, 400)),))


def _random_effect(p, Y):
    mean, within, between = p
    n = Y.shape[1]
    total = within**2 + n * between**2
    spread = jnp.sum((Y - Y.mean(1, keepdims=True)) ** 2, 1)
    misfits = spread / within**2 + n * (Y.mean(1) - mean) ** 2 / total
    return jnp.sum((n - 1) * jnp.log(within) + (jnp.log(total) + misfits) / 2)


def random_effect(rng, groups=20):
    """The effect's standard deviation starts on its bound, where its slope is 0."""
    Y = 10 ** rng.uniform(-1, 3) * (
        10 + rng.uniform(0.5, 3) * rng.normal(size=(groups, 1)) + rng.normal(size=(groups, 8))
    )
    return Fit(_random_effect, [0, 1, 0], (Y,), ([-np.inf, 1e-3, 0], [np.inf] * 3))


def _mixed(p, X, Y):
    return _random_effect(p[:3], Y - X @ p[3:])


def mixed(rng, slopes):
    """The same, beside fixed effects."""
    X = rng.normal(size=(30, 8, slopes))
    Y = random_effect(rng, 30).data[0]
    Y = Y + Y.std() * X @ rng.normal(size=slopes)
    lower = np.r_[-np.inf, 1e-3, 0, np.full(slopes, -np.inf)]
    return Fit(_mixed, np.r_[0, 1, 0, np.zeros(slopes)], (X, Y), (lower, np.full(slopes + 3, np.inf)))


def _scaled_effects(p, Y):
    mean, between, effects = p[0], p[1], p[2:]
    return (jnp.sum((Y - mean - between * effects[:, None]) ** 2) + effects @ effects + between**2) / 2


def scaled_effects(rng, groups):
    """Standard effects times their standard deviation, which starts at a saddle on its bound."""
    Y = 10 + rng.uniform(1, 3) * rng.normal(size=(groups, 1)) + rng.normal(size=(groups, 8))
    lower = np.r_[-np.inf, 0, np.full(groups, -np.inf)]
    return Fit(_scaled_effects, np.zeros(groups + 2), (Y,), (lower, np.full(groups + 2, np.inf)))


def _factors(p, M, seen):
    rank = len(p) // sum(M.shape)
    left, right = jnp.split(p.reshape(-1, rank), [len(M)])
    return jnp.mean(seen * (left @ right.T - M) ** 2)


def factorisation(rng, rows, columns, rank, fitted_rank=None, share_seen=1):
    M = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))
    M += 10 ** rng.uniform(-3, 0) * rng.normal(size=M.shape)
    return Fit(
        _factors, 0.1 * rng.normal(size=(rows + columns) * (fitted_rank or rank)), (M, rng.random(M.shape) < share_seen)
    )


def nonnegative_factorisation(rng, rows, columns, rank):
    M = rng.exponential(size=(rows, rank)) @ rng.exponential(size=(rank, columns)) + rng.random((rows, columns))
    x0 = rng.random((rows + columns) * rank)
    return Fit(_factors, x0, (M, np.ones_like(M)), (0 * x0, x0 + np.inf))


def _softmax(p, X, Y):
    return -jnp.mean(jnp.sum(Y * jax.nn.log_softmax(X @ p.reshape(X.shape[1], -1)), 1))


def softmax(rng, features):
    X = np.c_[np.ones(300), rng.normal(size=(300, features - 1))]
    labels = np.argmax(X @ rng.normal(size=(features, 3)) / 2 + rng.gumbel(size=(300, 3)), 1)
    X[:, 1] = rng.choice([40, 2000]) + 10 * X[:, 1]  # an age or a year
    return Fit(_softmax, np.zeros(3 * features), (X, np.eye(3)[labels]))


def dummies(rng, levels):
    """A column for each level beside a constant, the year, and an income twice."""
    year = rng.integers(1990, 2025, 200)
    income = rng.lognormal(10, 0.5, 200)
    X = np.c_[np.ones(200), np.eye(levels)[np.arange(200) % levels], year, income, income]
    y = X[:, 1:-3] @ rng.normal(size=levels) + (year - 2000) / 20 + income / 1e4
    return Fit(MISFITS["table"], np.zeros(X.shape[1]), (X, _noisy(rng, y)))


def kind(draw, *arguments):
    return lambda seed: draw(np.random.default_rng(seed), *arguments)


SOLVABLE = {
    "ten peaks": kind(peaks, 10),
    "thirty peaks": kind(peaks, 30),
    "ten bounded peaks": kind(peaks, 10, True),
    "decay": kind(decay),
    "growth": kind(growth),
    "saturation": kind(saturation),
    "power": kind(power),
    "weibull": kind(weibull),
    "student": kind(student),
    "a random effect": kind(random_effect),
    "mixed effects": kind(mixed, 70),
    "scaled effects": kind(scaled_effects, 40),
    "a small factorisation": kind(factorisation, 5, 4, 1),
    "a factorisation of too high a rank": kind(factorisation, 30, 20, 3, 5),
    "a factorisation of a part": kind(factorisation, 24, 18, 2, 2, 0.6),
    "a nonnegative factorisation": kind(nonnegative_factorisation, 30, 20, 3),
    "a small softmax": kind(softmax, 4),
    "a softmax": kind(softmax, 10),
    "many dummies": kind(dummies, 20),
}
AT_THE_LIMIT = {
    "a line over five years": kind(polynomial, 1, 5),
    "a cubic over fifty years": kind(polynomial, 3, 50),
    "a quadratic over five years": kind(polynomial, 2, 5),
    "a quartic over a century": kind(polynomial, 4, 100),
    "a table with a quadratic": kind(polynomial, 2, 5, 3),
    "a wide table with a cubic": kind(polynomial, 3, 50, 20),
}
