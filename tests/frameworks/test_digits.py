"""Networks on scikit-learn's digits, through the drivers. The manual's tests run the hand-written loops."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jaxgd

X, Y = load_digits(return_X_y=True)
TRAIN, TEST = (X[:1500] / 16, Y[:1500]), (X[1500:] / 16, Y[1500:])


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(nn.relu(nn.Dense(32)(x))))


def loss(params, batch, *, key):
    logits = Net().apply(params, batch[0], train=True, rngs={"dropout": key})
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def error(params):
    return (Net().apply(params, TEST[0], train=False).argmax(-1) != TEST[1]).mean()


@jax.jit
def init(key):
    return Net().init(key, TRAIN[0][:1], train=False)


@pytest.mark.slow
def test_flax_with_dropout_through_minimize_and_sweep():
    options = {"data": TRAIN, "batch_size": 32, "steps": 400}
    runs = jaxgd.sweep(loss, init, jaxgd.heavy_ball, {"learning_rate": [1e-4, 0.05]}, score=error, **options)
    assert runs.best().hyperparams == {"learning_rate": 0.05}
    assert runs.best().score < 0.15
    alone = jaxgd.minimize(loss, init, jaxgd.heavy_ball(1e-4), score=error, **options)
    np.testing.assert_allclose(alone.value, runs.value[0, 0], rtol=1e-4)


def test_equinox_model_is_a_start():
    def loss(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(batch[0]), batch[1]).mean()

    model = eqx.nn.MLP(64, 10, 32, 1, key=jax.random.key(0))
    trained = jaxgd.minimize(loss, model, jaxgd.nag(0.05, 0.9), data=TRAIN, batch_size=32, steps=400).params
    assert (jax.vmap(trained)(TEST[0]).argmax(-1) == TEST[1]).mean() > 0.85
