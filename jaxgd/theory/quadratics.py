"""Exact analysis of gradient descent, heavy ball and NAG on a quadratic, one eigenmode at a time.

Along an eigenvector of the Hessian, with eigenvalue e, the error z = x - x* of all three obeys

    z_{t+1} = a z_t - c z_{t-1},      a = 1 + beta - eta e (1 + gamma),      c = beta - eta e gamma

where the gradient is taken gamma = beta velocities ahead for "nag", and gamma = 0 for "heavy_ball" and "gd".
`learning_rate` and `momentum` may be arrays, which broadcast. All of it is NumPy, in float64.
"""

import math
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from jaxgd import _checks
from jaxgd.schedules import chebyshev_rate
from jaxgd.theory import _constants

type Method = Literal["gd", "heavy_ball", "nag"]


def _momenta(method: Method, momentum: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """beta and gamma."""
    if method not in get_args(Method.__value__):
        raise ValueError(f"method must be one of {get_args(Method.__value__)}; got {method!r}")
    _checks.require("momentum", momentum, lambda x: (x >= 0) & (x < 1), "a number in [0, 1)")
    if method == "gd":
        _checks.require("momentum", momentum, lambda x: x == 0, "0 for 'gd'; 'heavy_ball' and 'nag' take one")
    beta = np.asarray(momentum, float)
    gamma = beta if method == "nag" else np.zeros_like(beta)
    return beta, gamma


def _modes(method: Method, eigenvalues: ArrayLike, learning_rate: ArrayLike, momentum: ArrayLike) -> tuple[Any, ...]:
    """a, c, eta and e, with the modes on the last axis."""
    _checks.nonnegative("eigenvalues", eigenvalues)
    _checks.nonnegative("learning_rate", learning_rate)
    e = np.atleast_1d(np.asarray(eigenvalues, float))
    if e.ndim != 1 or not e.size:
        raise ValueError(f"eigenvalues must be a list, such as np.linalg.eigvalsh(hessian); got shape {e.shape}")
    eta, beta, gamma = (np.asarray(x, float)[..., None] for x in (learning_rate, *_momenta(method, momentum)))
    a = 1 + beta - eta * e * (1 + gamma)
    c = beta - eta * e * gamma
    return a, c, eta, e


def mode_paths(
    method: Method, eigenvalues: ArrayLike, learning_rate: ArrayLike, momentum: ArrayLike = 0.0, *, steps: int
) -> np.ndarray:
    """The exact path of a method on a quadratic: the error z_t along each eigenvector, relative to its start.

    Steps t = 0 .. `steps` are on the first axis, and the modes on the last. The gap is sum(e z_t^2) / 2.

    Args:
        method: "gd", "heavy_ball" or "nag".
        eigenvalues: those of the Hessian.
        learning_rate: a constant step, or an array of them.
        momentum: a constant momentum, or an array that broadcasts with `learning_rate`.
        steps: how many steps to take.

    >>> mode_paths("gd", [1, 3], 0.5, steps=2).tolist()
    [[1.0, 1.0], [0.5, -0.5], [0.25, 0.25]]
    """
    a, c, _, _ = _modes(method, eigenvalues, learning_rate, momentum)
    z = [np.ones_like(a)] * 2
    for _ in range(_checks.count("steps", steps)):
        z.append(a * z[-1] - c * z[-2])
    return np.stack(z[1:])


def spectral_radius(method: Method, eigenvalues: ArrayLike, learning_rate: ArrayLike, momentum: ArrayLike = 0.0) -> Any:
    """The rate of a method on a quadratic: the factor by which its slowest mode shrinks per step in the long run.

    Every start converges if and only if it is below 1. The arguments are those of `mode_paths`.

    >>> spectral_radius("heavy_ball", [1, 9], [0.25, 0.5], 0.25).round(2).tolist()
    [0.5, 3.17]
    """
    a, c, _, _ = _modes(method, eigenvalues, learning_rate, momentum)
    root = np.sqrt(a**2 - 4 * c + 0j)
    return np.max(np.abs(np.abs(a) + root) / 2, axis=-1)


def stability_edge(method: Method, momentum: ArrayLike = 0.0, *, L: float) -> Any:
    """The step below which every start converges, on a quadratic whose largest eigenvalue is L.

        "gd" and "heavy_ball":  2 (1 + momentum) / L
        "nag":                  2 (1 + momentum) / ((1 + 2 momentum) L)

    >>> stability_edge("heavy_ball", 0.5, L=1).item(), stability_edge("nag", 0.5, L=1).item()
    (3.0, 1.5)
    """
    beta, gamma = _momenta(method, momentum)
    return 2 * (1 + beta) / ((1 + 2 * gamma) * _constants.positive("L", L))


class Tuning(NamedTuple):
    """Constant coefficients, and the rate that they reach."""

    learning_rate: float
    momentum: float
    spectral_radius: float


def best_tuning(method: Method, *, L: float, mu: float) -> Tuning:
    """The fastest step and momentum on quadratics with eigenvalues in [mu, L], and their `spectral_radius`.

    On other functions they may not converge.

    >>> best_tuning("heavy_ball", L=9, mu=1)
    Tuning(learning_rate=0.25, momentum=0.25, spectral_radius=0.5)
    """
    _momenta(method, 0.0)
    L, mu = _constants.curvature(L, mu, strong=True)
    if method == "gd":
        return Tuning(2 / (L + mu), 0.0, (L - mu) / (L + mu))
    if method == "heavy_ball":
        q = chebyshev_rate(L, mu)
        return Tuning(4 / (math.sqrt(L) + math.sqrt(mu)) ** 2, q**2, q)
    k = math.sqrt(3 * (L / mu) + 1)
    return Tuning(4 / (3 * L + mu), (k - 2) / (k + 2), 1 - 2 / k)


def noise_ball(
    method: Method, eigenvalues: ArrayLike, learning_rate: ArrayLike, momentum: ArrayLike = 0.0, *, variance: ArrayLike
) -> Any:
    """The mean gap at which gradient noise holds a run with a constant step, on a quadratic; inf if it is unstable.

        lim E f(x_t) - f* = sum over modes of (e / 2) eta^2 C (1 + c) / ((1 - c) ((1 + c)^2 - a^2))

    where each mode obeys z_{t+1} = a z_t - c z_{t-1}. `variance` is C, the noise's variance along each eigenvector: one
    number, or one per mode. The other arguments are those of `mode_paths`. The level is exact for independent noise
    added to each gradient. The noise from sampling rows depends on x, so for it the level is approximate.

    >>> float(noise_ball("gd", [1.0], 1.0, variance=1.0))
    0.5
    """
    _checks.positive("eigenvalues", eigenvalues)
    _checks.positive("learning_rate", learning_rate)
    _checks.nonnegative("variance", variance)
    a, c, eta, e = _modes(method, eigenvalues, learning_rate, momentum)
    if np.shape(variance) not in ((), e.shape):
        raise ValueError(
            f"variance must be one number or one per eigenvalue, {e.shape}; got shape {np.shape(variance)}"
        )
    margin = (1 - c) * (1 + c + a)  # the other factor, 1 + c - a, is eta e
    stable = (c < 1) & (margin > 0)
    levels = eta * np.asarray(variance, float) * (1 + c) / (2 * np.where(stable, margin, 1))
    return np.where(stable, levels, np.inf).sum(axis=-1)
