"""Refusal of a user's `Loss` whose methods disagree. A wrong conjugate would make the certificate false."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._internals import is_tracer
from jaxgd._tree import held_constant
from jaxgd._user_code import jit
from jaxgd.problems.linear.arithmetic import epsilon
from jaxgd.problems.linear.host import on_host
from jaxgd.problems.linear.losses import Loss

MAX_ROWS = 256  # of the targets that are tried
AGREEMENT = 1e-2  # relative: far above rounding, and below any slip in a formula


def check_loss(loss: Loss, y: jax.Array) -> None:
    """Try the loss on some of the targets y, at margins between -2 and 2. Under a trace only the shapes are checked."""
    errors = _errors(loss, y[:MAX_ROWS] if is_tracer(y) else on_host(y)[:MAX_ROWS])
    if is_tracer(errors):
        return
    name = type(loss).__name__
    of_conjugate, of_curvature = errors.tolist()
    if not of_conjugate <= AGREEMENT:
        raise ValueError(
            f"{name}.conjugate does not match its value: at theta = l'(z), l(z) + l*(theta) must equal theta z, "
            "and both must be finite for every y"
        )
    if not of_curvature <= AGREEMENT:
        raise ValueError(f"{name}.curvature does not match its value: at theta = l'(z) it must equal l''(z)")


@jit
def _errors(loss: Loss, y: Any) -> jax.Array:
    """The relative errors in Fenchel's equality and in the curvature."""
    loss, y = held_constant((loss, y))
    z = 2 * jnp.cos(jnp.arange(1, len(y) + 1, dtype=y.dtype))[None]  # off the round numbers, where pieces may join
    value = _with_shape(loss, "value", loss.value(z, y), y.shape)
    theta = loss.slope(z, y)
    conjugate = _with_shape(loss, "conjugate", loss.conjugate(theta, y), y.shape)
    curvature = _with_shape(loss, "curvature", loss.curvature(theta, y), z.shape)
    step = epsilon(z) ** (1 / 3)
    below = (theta - loss.slope(z - step, y)) / step
    above = (loss.slope(z + step, y) - theta) / step
    doubt = jnp.abs(above - below) + 8 * epsilon(z) * jnp.abs(theta) / step
    fenchel = _relative(jnp.abs(value + conjugate - theta * z), jnp.abs(value) + jnp.abs(conjugate))
    second = _relative(jnp.maximum(jnp.abs(curvature - (above + below) / 2) - doubt, 0), jnp.abs(above + below))
    return jnp.stack([fenchel, second])


def _with_shape(loss: Loss, method: str, result: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if jnp.shape(result) != shape:
        wanted = "(rows,)" if len(shape) == 1 else "(1, rows)"
        raise ValueError(
            f"{type(loss).__name__}.{method} must return shape {wanted}, given z or theta of shape (1, rows) and y of "
            f"shape (rows,); got {jnp.shape(result)} for {shape[-1]} rows"
        )
    return result


def _relative(errors: jax.Array, sizes: jax.Array) -> jax.Array:
    total = jnp.sum(errors)
    return jnp.where(total == 0, 0, total / jnp.sum(sizes))
