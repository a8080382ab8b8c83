"""Losses of a linear model, as functions of the margins z = X w. Rows lie on the last axis."""

import jax
import jax.numpy as jnp

from jaxgd._tree import Node


class Square(Node):
    smoothness = 1.0

    def value(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return (z - y) ** 2 / 2


class Logistic(Node):
    smoothness = 0.25

    def value(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jax.nn.softplus(-y * z)


class Softmax(Node):
    smoothness = 0.5

    def value(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(z, 0) - jnp.sum(jnp.where(jnp.arange(len(z))[:, None] == y, z, 0), 0)


class Hinge(Node):
    smoothness = float("inf")

    def value(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jax.nn.relu(1 - y * z)
