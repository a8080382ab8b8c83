"""Flax NNX on scikit-learn's digits, in bfloat16 with float32 parameters, and with donated buffers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from tests.frameworks.test_digits import TEST, TRAIN

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_nnx_trains():
    layer = functools.partial(nnx.Linear, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    graph, params = nnx.split(nnx.Sequential(layer(64, 32), nnx.relu, layer(32, 10)))
    tx = jaxgd.nag(0.05, 0.9)

    def loss(params, X, y):
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(X).astype(float), y).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, X, y):
        updates, state = tx.update(jax.grad(loss)(params, X, y), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for rows in np.random.default_rng(0).integers(1500, size=(300, 32)):
        params, state = step(params, state, TRAIN[0][rows], TRAIN[1][rows])
    model = nnx.merge(graph, jaxgd.eval_params(state, params))
    assert (model(TEST[0]).argmax(-1) == TEST[1]).mean() > 0.85
