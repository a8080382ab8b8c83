"""The length and the momentum of a linear model's next move, found on cached margins without a product with X."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd.problems.linear.arithmetic import sums
from jaxgd.problems.linear.risk import Point, Risk

INDEPENDENCE = 1e-3  # momentum counts only if this share of its curvature lies across the new direction
FLATNESS = 0.1  # a length is accepted once the slope has shrunk to this share of the first
MAX_TRIALS = 30
ACCEPTED = -1


class Move(NamedTuple):
    """A change of the weights, and the change of the margins that it makes."""

    w: jax.Array
    z: jax.Array

    def plus(self, t: Scalar, other: Move) -> Move:
        return Move(self.w + t * other.w, self.z + t * other.z)

    def times(self, t: Scalar) -> Move:
        return Move(t * self.w, t * self.z)


def _over_rows(risk: Risk, *terms: jax.Array) -> list[jax.Array]:
    """For each array of the margins' shape, the weighted mean over the rows of the sum over the outputs."""
    return [total / risk.X.shape[0] for total in sums(*map(risk.weighted, terms))]


def _curved(risk: Risk, at: Point, u: jax.Array) -> jax.Array:
    """l'' u. With one output, rows where the loss is straight keep the trace of curvature that bounds the step."""
    if risk.outputs == 1:
        return risk.loss.working_curvature(at.z, at.theta, risk.y) * u
    return risk.loss.hessian_product(at.theta, risk.y, u)


def plane_step(risk: Risk, at: Point, g: jax.Array, ridge: jax.Array, p: Move, q: Move) -> Move:
    """a p + b q, for Newton's step in (a, b). On a quadratic these are the steps of conjugate gradients.

    [p'Hp  p'Hq] [a]     [g p]
    [p'Hq  q'Hq] [b] = - [g q]
    """
    along_p = _curved(risk, at, p.z)
    along_q = _curved(risk, at, q.z)
    of_loss = _over_rows(risk, p.z * along_p, p.z * along_q, q.z * along_q)
    gp, gq, *of_ridge = sums(g * p.w, g * q.w, ridge * p.w * p.w, ridge * p.w * q.w, ridge * q.w * q.w)
    pp, pq, qq = map(jnp.add, of_loss, of_ridge, strict=False)
    across = qq - pq * (pq / pp)
    b = jnp.where(across > INDEPENDENCE * qq, -(gq - gp * (pq / pp)) / across, 0)
    a = -(gp + b * pq) / pp
    usable = jnp.isfinite(a) & jnp.isfinite(b)
    return p.times(jnp.where(usable, a, 1)).plus(jnp.where(usable, b, 0), q)


class _Bracket(NamedTuple):
    low: jax.Array  # phi' < 0 here,
    at_low: jax.Array
    high: jax.Array  # and phi' >= 0 here
    at_high: jax.Array
    t: jax.Array  # the next length to try
    trials_left: jax.Array  # or ACCEPTED


def line_search(risk: Risk, at: Point, g: jax.Array, ridge: jax.Array, move: Move) -> tuple[jax.Array, jax.Array]:
    """A t near the minimiser of phi(t) = F(at + t move), with phi(t) <= phi(0); and phi'(0).

    It looks at slopes only, since differences of values drown in rounding long before the certificate is met. phi is
    convex, so phi(t) - phi(0) <= (t / 2) (phi'(t / 2) + phi'(t)).
    """

    def of_l1(t: Scalar, side: int) -> jax.Array:
        """The terms of the l1 penalty's slope, from the left or from the right."""
        w = at.w + t * move.w
        return risk.lasso * jnp.where(w == 0, side * jnp.abs(move.w), jnp.sign(w) * move.w)

    def slopes(*lengths: jax.Array) -> list[jax.Array]:
        changes = [risk.loss.slope(at.z + t * move.z, risk.y) - at.theta for t in lengths]
        of_loss = _over_rows(risk, *(change * move.z for change in changes))
        found = [linear + t * quadratic + more for t, more in zip(lengths, of_loss, strict=True)]
        if risk.l1 is None:
            return found
        return list(map(jnp.add, found, sums(*(of_l1(t, -1) for t in lengths)), strict=False))

    def trial(b: _Bracket) -> _Bracket:
        here, halfway = slopes(b.t, b.t / 2)
        descends = (here <= 0) | (here + halfway <= 0)
        accepted = descends & ((jnp.abs(here) <= -FLATNESS * first) | (makes_zeros & (b.t == 1)))
        return _narrowed(b, here, first, accepted)

    linear, quadratic = sums(g * move.w, ridge * move.w**2)
    first = linear
    makes_zeros: Scalar = False
    if risk.l1 is not None:  # a full step that brings weights to exactly 0 is worth more than the best one
        first += sums(of_l1(0, 1))[0]
        makes_zeros = jnp.any((at.w != 0) & (at.w + move.w == 0))
    zero = jnp.zeros_like(first)
    start = _Bracket(zero, first, zero + jnp.inf, zero, zero + 1, jnp.where(first < 0, MAX_TRIALS, zero))
    # The bracket is carried as one array, which XLA updates in one kernel and not in six.
    ended = jax.lax.while_loop(lambda b: b[-1] > 0, lambda b: jnp.stack(trial(_Bracket(*b))), jnp.stack(start))
    last = _Bracket(*ended)
    return jnp.where(last.trials_left == ACCEPTED, last.t, last.low), first


def _narrowed(b: _Bracket, here: jax.Array, first: jax.Array, accepted: jax.Array) -> _Bracket:
    """The bracket once the slope at t is known. The next t comes from a secant, kept well inside or well beyond."""
    falling = here < 0
    low = jnp.where(falling, b.t, b.low)
    at_low = jnp.where(falling, here, b.at_low)
    high = jnp.where(falling, b.high, b.t)
    at_high = jnp.where(falling, b.at_high, here)

    secant = jnp.fmin(jnp.fmax(at_low / (at_low - at_high), 0.1), 0.8)
    overshot_twice = (low == 0) & (high < 1)  # far out phi' may be flat, and the secant would creep
    inside = low + (high - low) * jnp.where(overshot_twice, 0.1, secant)
    beyond = low * jnp.clip(first / jnp.minimum(first - at_low, first / 4), 1.5, 4)
    t = jnp.where(accepted, b.t, jnp.where(high < jnp.inf, inside, beyond))

    closed = low >= 0.9 * high
    trials_left = jnp.where(accepted, ACCEPTED, jnp.where(closed, 0, b.trials_left - 1))
    return _Bracket(low, at_low, high, at_high, t, trials_left)
