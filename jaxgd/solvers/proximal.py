"""What proximal steps still promise, under a prox that couples variables.

Such a prox fixes the metric, so only the objective's scale is free.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.prox import ProxFn
from jaxgd.solvers.curvature import Outlook
from jaxgd.solvers.landscape import Landscape, Point, ravel
from jaxgd.solvers.vectors import finite, norm, ratio, sums

RUNG = 8.0  # between the lengths of trial steps: the best of them has a third of the best gain at least
VISIBLE_ULPS = 16  # a shorter move is the rounding of the prox


class _Rung(NamedTuple):
    eta: jax.Array
    climbs: jax.Array  # whether a longer step is worth a trial
    gain: jax.Array  # the largest so far
    curvature: jax.Array  # along the latest move
    slack: jax.Array  # whether the prox left that move as it was
    evaluations: jax.Array


def proximal_outlook(smooth: Landscape, prox: ProxFn, point: Point) -> tuple[Outlook, jax.Array, jax.Array, jax.Array]:
    """What proximal steps promise; the value's rounding; whether the prox is idle there; and the evaluations taken.

    By the definition of a prox, the move d = prox(x - eta g, eta) - x gains at least

        (|d|^2 / eta - <g(x + d) - g(x), d>) / 2

    on a quadratic. That needs neither the penalty nor a derivative of the prox. eta climbs from the shortest step that
    could gain more than rounding, up to 1 / curvature.
    """
    eps = smooth.eps
    x = point.x
    size = norm(x)
    slope = norm(point.grad)
    rounding = eps * (jnp.abs(point.value) + slope * size)
    shortest = finite(ratio(ratio(rounding, slope), slope))
    shortest = jnp.where(shortest > 0, shortest, eps)

    def climb(old: _Rung) -> _Rung:
        eta = old.eta
        stepped = x - eta * point.grad
        move = ravel(prox(smooth.params(stepped), eta)) - x
        length = norm(move)
        change = smooth.point(x + move).grad - point.grad
        curvature = ratio(sums(change * ratio(move, length))[0], length)
        blur = VISIBLE_ULPS * eps * (size + eta * slope)
        gain = jnp.where(length > blur, length * (length / eta - curvature * length) / 2, 0)
        overshot = (length > blur) & (eta * curvature >= 1)
        return _Rung(
            eta=RUNG * eta,
            climbs=~overshot & (eta * eps**2 < shortest) & jnp.isfinite(eta * slope),
            gain=jnp.fmax(gain, old.gain),
            curvature=jnp.where(length > 0, curvature, old.curvature),
            slack=old.slack & (norm(x + move - stepped) <= blur),
            evaluations=old.evaluations + 1,
        )

    zero = jnp.zeros_like(shortest)
    first = _Rung(shortest, jnp.array(True), zero, zero, jnp.array(True), jnp.int32(1))
    last = jax.lax.while_loop(lambda rung: rung.climbs, climb, first)
    nowhere = jnp.zeros_like(x)
    outlook = Outlook(nowhere, last.gain, nowhere, size * jnp.sqrt(jnp.abs(finite(last.curvature))))
    return outlook, rounding, last.slack, last.evaluations
