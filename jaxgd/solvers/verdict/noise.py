"""What rounding does near a point, measured by moving each variable a few ulps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.spectrum import Spectrum
from jaxgd.solvers.vectors import finite, random_signs, sums

JITTERS = 16  # so that the mean of their slopes has a quarter of the error of one
JITTER_ULPS = 2  # the least that is sure to change x, and so the rounding of all that is computed from it
JUMP_ULPS = 1000  # a jitter that changes the value by this much has crossed a jump, and shows no rounding
VALUE_MARGIN = 8  # times the largest error that the jitters saw, since they are few
SLOPE_ULPS = 1 / 8  # of sqrt|f|: twice the bias that rounding gave a slope along any exact redundancy that was tried


class Noise(NamedTuple):
    """Each figure has its margin."""

    of_x: jax.Array  # what a few ulps in every variable do to the value
    of_value: jax.Array  # the part of that which no slope or curvature explains
    steepest: jax.Array  # for each variable, the largest size of its slope
    sure_slopes: jax.Array | None  # along each vector of the spectrum: the slope, less its scatter


def measure(flattened: Flattened, point: Point, active: ActiveSet, size: jax.Array, spectrum: Spectrum | None) -> Noise:
    """`size` is the norm of x in the scale of the curvature."""
    eps = flattened.eps

    def jitter(steepest: jax.Array, k: jax.Array) -> tuple[jax.Array, Any]:
        share = JITTER_ULPS * eps * (1 + k.astype(point.x.dtype) / JITTERS) * random_signs(k, point.x)
        near = flattened.point(active.clip(point.x + jnp.where(active.free, share * point.x, 0)))
        slope = finite(jnp.where(active.free, active.slope + (near.grad - point.grad), 0))
        change = near.value - point.value
        (explained,) = sums((active.slope + slope) / 2 * (near.x - point.x))  # exact on a quadratic
        slopes = spectrum and spectrum.along(slope)
        return jnp.maximum(steepest, jnp.abs(slope)), (change, change - explained, slopes)

    steepest, (changes, errors, slopes) = jax.lax.scan(jitter, jnp.abs(point.grad), jnp.arange(JITTERS, dtype="int32"))
    value = jnp.abs(point.value)
    is_smooth = jnp.abs(changes) < JUMP_ULPS * eps * (value + size**2)

    def with_margin(samples: jax.Array) -> jax.Array:
        return VALUE_MARGIN * jnp.maximum(jnp.max(jnp.where(is_smooth, jnp.abs(samples), 0)), eps * value)

    return Noise(
        with_margin(changes),
        with_margin(errors),
        steepest,
        spectrum and _sure_mean(slopes, SLOPE_ULPS * eps * jnp.sqrt(value)),
    )


def _sure_mean(samples: jax.Array, bias: jax.Array) -> jax.Array:
    """The samples' mean, brought toward 0 by their standard deviation. That is four standard errors of the mean."""
    mean = jnp.mean(samples, 0)
    rounding_error = jnp.maximum(jnp.std(samples, 0, ddof=1), bias)
    return mean - jnp.clip(mean, -rounding_error, rounding_error)
