"""A user's prox, made to spare the intercept, which is the last row of the parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Node, Scalar
from jaxgd.prox import Box, ElasticNet, Prox, ProxFn, penalty
from jaxgd.prox.base import scaled


def sparing(prox: ProxFn, params: jax.ShapeDtypeStruct) -> ProxFn:
    """`prox` on the weights alone; or as it is, if its own arrays have an entry for the intercept."""
    weights = jax.ShapeDtypeStruct((params.shape[0] - 1, *params.shape[1:]), params.dtype)
    if isinstance(prox, OnWeights) or not _accepts(prox, weights):
        return prox
    if type(prox) is Box:
        return Box(_padded(prox.lower, -np.inf, weights), _padded(prox.upper, np.inf, weights))
    if type(prox) is ElasticNet:
        return ElasticNet(_padded(prox.l1, 0, weights), _padded(prox.l2, 0, weights))
    if isinstance(prox, Prox) or not _accepts(prox, params):
        return OnWeights(prox)
    return OnWeightsUnlessSpared(prox)


def _accepts(prox: ProxFn, params: jax.ShapeDtypeStruct) -> bool:
    """Whether the arrays that `prox` holds fit parameters of this shape."""
    try:
        return jax.eval_shape(lambda x: prox(x, 1.0), params).shape == params.shape
    except TypeError, ValueError, IndexError:
        return False


def _padded(entries: Any, for_intercept: float, weights: jax.ShapeDtypeStruct) -> jax.Array:
    spread = jnp.broadcast_to(jnp.asarray(entries, weights.dtype), weights.shape)
    return jnp.concatenate([spread, jnp.full_like(spread[:1], for_intercept)])


class OnWeights(Node):
    """The prox of h(w), as a function of (w, b)."""

    inner: Any

    @property
    def is_constraint(self) -> bool:
        return getattr(self.inner, "is_constraint", True)

    def __call__(self, params: jax.Array, step: Scalar = 1.0) -> jax.Array:
        return jnp.concatenate([self.inner(params[:-1], step), params[-1:]])

    def penalty(self, params: jax.Array) -> Scalar:
        return penalty(self.inner, params[:-1])

    def scaled(self, scale: jax.Array) -> OnWeights | None:
        inner = scaled(self.inner, scale[:-1])
        return inner and OnWeights(inner)


class OnWeightsUnlessSpared(OnWeights):
    """For a plain function, which may expect all the parameters and leave the intercept alone by itself."""

    def __call__(self, params: jax.Array, step: Scalar = 1.0) -> jax.Array:
        whole = self.inner(params, step)
        return jnp.where(jnp.all(whole[-1] == params[-1]), whole, super().__call__(params, step))

    def penalty(self, params: jax.Array) -> Scalar:
        return penalty(self.inner, jnp.asarray(params).at[-1].set(0))
