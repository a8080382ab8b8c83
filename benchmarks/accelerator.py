"""Runs and sweeps of small and large networks, against optax in a scan and its vmap. It is meant for a GPU."""

import functools
import importlib.metadata

import jax
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import both, race, table

RATES = np.geomspace(1e-4, 3e-3, 32).astype(np.float32)


def compare(loss, params, data, batch_size, steps, lanes):
    def by_hand(rate, params, data):
        tx, key = optax.adam(rate), jax.random.key(0)
        return models.trained_loss(tx, loss, params, data, key, steps, batch_size)

    options, rates = {"data": data, "batch_size": batch_size, "steps": steps}, RATES[:: 32 // lanes]
    if lanes == 1:
        ours = functools.partial(jaxgd.minimize, loss, params, optax.adam(float(rates[0])), **options)
        peer = functools.partial(jax.jit(by_hand), rates[0], params, data)
    else:
        ours = functools.partial(jaxgd.sweep, loss, params, optax.adam, {"learning_rate": rates}, **options)
        peer = functools.partial(jax.jit(jax.vmap(by_hand, (0, None, None))), rates, params, data)
    ours, peer = race({"ours": lambda: ours().value, "peer": lambda: peer()[0]}, rounds=2, seconds=0).values()
    np.testing.assert_allclose(np.ravel(ours.answer)[0], np.ravel(peer.answer)[0], rtol=0.2, atol=0.05)
    return both(ours), both(peer), f"{peer.warm / ours.warm:.2f}x"


def cases():
    def mlp(rows, sizes):
        params = jax.jit(functools.partial(models.mlp_init, sizes=sizes))(jax.random.key(0))
        return models.mlp_loss, params, models.classification(rows, sizes[0], sizes[-1])

    yield (
        "Logistic, 10000 x 100",
        (models.logistic_loss, np.zeros(100, np.float32), models.classification(10_000, 100), 32, 20_000),
        32,
    )
    yield "MLP 64-32-10", (*mlp(4000, (64, 32, 10)), 32, 10_000), 32
    yield "MLP 784-2048-2048-10", (*mlp(20_000, (784, 2048, 2048, 10)), 512, 2000), 4
    yield "CNN", (models.cnn_loss, jax.jit(models.cnn_init)(jax.random.key(0)), models.images(8192), 128, 2000), 4


def main():
    rows = [
        [f"{name}, {case[-1]} steps", count, *compare(*case, count)]
        for name, case, lanes in cases()
        for count in (1, lanes)
    ]
    print(f"{jax.devices()[0].device_kind}, jax {importlib.metadata.version('jax')}.\n")
    print(table(["Adam on minibatches", "Lanes", "jaxgd", "optax", "Ratio"], rows))


if __name__ == "__main__":
    main()
