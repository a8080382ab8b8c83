"""Sweeps of minibatch SGD with momentum, 32 step sizes x 4 seeds, against optax in jit(vmap(scan))."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import both, race, table

RATES, SEEDS, BATCH = jnp.logspace(-3.5, -1, 32), 4, 32


def contestants(loss, init, data, steps):
    def lane(rate, seed, data):
        key = jax.random.key(seed)
        return loss(models.optax_minibatches(optax.sgd(rate, 0.9), loss, init(key), data, key, steps, BATCH), data)

    flat = jax.jit(jax.vmap(lane, (0, 0, None)))
    nested = jax.jit(jax.vmap(jax.vmap(lane, (0, None, None)), (None, 0, None), out_axes=1))
    seeds, sgd = jnp.arange(SEEDS), functools.partial(jaxgd.sgd, momentum=0.9)
    pairs = jnp.repeat(RATES, SEEDS), jnp.tile(seeds, len(RATES))
    options = {"data": data, "batch_size": BATCH, "steps": steps, "seeds": SEEDS}
    return {
        "jaxgd": lambda: jaxgd.sweep(loss, init, sgd, {"learning_rate": RATES}, **options).value,
        "flat": lambda: flat(*pairs, data).reshape(-1, SEEDS),
        "nested": lambda: nested(RATES, seeds, data),
    }


def cases():
    for n, d, steps in ((569, 30, 5000), (10_000, 100, 5000), (5000, 784, 2000)):
        data = models.classification(n, d)
        yield f"logistic, {n} x {d}, {steps} steps", models.logistic_loss, lambda _, d=d: np.zeros(d), data, steps
    for n, sizes, steps in ((1797, (64, 32, 10), 1000), (4000, (20, 64, 64, 5), 500)):
        init = jax.jit(functools.partial(models.mlp_init, sizes=sizes))
        data = models.classification(n, sizes[0], sizes[-1])
        yield f"MLP {'-'.join(map(str, sizes))}, {n} rows, {steps} steps", models.mlp_loss, init, data, steps


def main():
    rows = []
    for name, *case in cases():
        times = race(contestants(*case), rounds=2)
        ours, flat, nested = times.values()
        # The batches differ, so the answers agree as two sets of seeds do.
        np.testing.assert_allclose(ours.answer[:12].mean(1), flat.answer[:12].mean(1), rtol=0.05)
        rows.append(
            [name, *map(both, times.values()), f"{flat.warm / ours.warm:.1f}x", f"{nested.warm / ours.warm:.1f}x"]
        )
    print(table(["Sweep", "jaxgd", "optax, flat", "optax, nested", "over flat", "over nested"], rows))


if __name__ == "__main__":
    main()
