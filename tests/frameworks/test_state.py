"""Networks with BatchNorm and dropout, against a hand-written loop on the same batches."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax

import jaxgd
from jaxgd.batches.sources import key_for
from tests.frameworks.test_digits import TEST, TRAIN

BATCHES = [(TRAIN[0][rows], TRAIN[1][rows]) for rows in np.random.default_rng(0).integers(1500, size=(40, 32))]
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def by_hand(loss, params, model_state):
    @eqx.filter_jit
    def step(params, model_state, opt_state, batch, t):
        key = key_for(0, "objective", t)
        grads, model_state = eqx.filter_grad(loss, has_aux=True)(params, batch, model_state=model_state, key=key)
        updates, opt_state = OPTIMIZER.update(grads, opt_state)
        return eqx.apply_updates(params, updates), model_state, opt_state

    opt_state = OPTIMIZER.init(eqx.filter(params, eqx.is_inexact_array))
    for t, batch in enumerate(BATCHES):
        params, model_state, opt_state = step(params, model_state, opt_state, batch, np.int32(t))
    return params, model_state


def matches_the_loop(loss, params, model_state):
    result = jaxgd.minimize(loss, params, OPTIMIZER, data=iter(BATCHES), steps=40, model_state=model_state)
    found, wanted = (
        jax.tree.leaves(eqx.filter(tree, eqx.is_array))
        for tree in ((result.params, result.model_state), by_hand(loss, params, model_state))
    )
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)
    return result


def test_flax():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(16)(x))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=False)(nn.tanh(x)))

    def loss(params, batch, *, model_state, key):
        logits, moved = Net().apply({"params": params} | model_state, batch[0], rngs=key, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), moved

    variables = jax.jit(Net().init)(jax.random.key(0), TRAIN[0][:2])
    matches_the_loop(loss, variables.pop("params"), variables)


class Model(eqx.Module):
    layers: eqx.nn.Sequential

    def __init__(self, key):
        norm = eqx.nn.BatchNorm(16, axis_name="batch", momentum=0.8, mode="batch")
        tanh, dropout = eqx.nn.Lambda(jax.nn.tanh), eqx.nn.Dropout(0.2)
        self.layers = eqx.nn.Sequential(
            [eqx.nn.Linear(64, 16, key=key), norm, tanh, dropout, eqx.nn.Linear(16, 10, key=key)]
        )

    def __call__(self, X, state, key):
        def one(x, key):
            return self.layers(x, state, key=key)

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(X, jax.random.split(key, len(X)))


def test_equinox_and_loading_for_inference(tmp_path):
    def loss(model, batch, *, model_state, key):
        logits, model_state = model(batch[0], model_state, key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), model_state

    @eqx.filter_jit
    def accuracy(model, state):
        logits, _ = eqx.nn.inference_mode(model)(TEST[0], state, jax.random.key(0))
        return (logits.argmax(-1) == TEST[1]).mean()

    result = matches_the_loop(loss, *eqx.nn.make_with_state(Model)(jax.random.key(0)))
    result.save(tmp_path)
    loaded = jaxgd.load(tmp_path, like=eqx.nn.make_with_state(Model)(jax.random.key(1)))
    assert accuracy(loaded.params, loaded.model_state) == accuracy(result.params, result.model_state) > 0.7
    assert loaded.params.layers[3].p == 0.2
