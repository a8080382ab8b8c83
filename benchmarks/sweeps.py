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
        return models.trained_loss(optax.sgd(rate, 0.9), loss, init(key), data, key, steps, BATCH)

    flat = jax.jit(jax.vmap(lane, (0, 0, None)))
    nested = jax.jit(jax.vmap(jax.vmap(lane, (0, None, None)), (None, 0, None), out_axes=1))
    seeds, sgd = jnp.arange(SEEDS), functools.partial(jaxgd.sgd, momentum=0.9)
    pairs = jnp.repeat(RATES, SEEDS), jnp.tile(seeds, len(RATES))
    options = {"data": data, "batch_size": BATCH, "steps": steps, "seeds": SEEDS}
    return {
        "jaxgd": lambda: jaxgd.sweep(loss, init, sgd, {"learning_rate": RATES}, **options).value,
        "flat": lambda: flat(*pairs, data)[0].reshape(-1, SEEDS),
        "nested": lambda: nested(RATES, seeds, data)[0],
    }


def cases():
    for n, d, steps in ((569, 30, 5000), (10_000, 100, 5000), (5000, 784, 2000)):
        data = models.classification(n, d)
        yield f"logistic, {n} x {d}, {steps} steps", models.logistic_loss, lambda _, d=d: np.zeros(d), data, steps
    for n, sizes, steps in ((1797, (64, 32, 10), 1000), (4000, (20, 64, 64, 5), 500)):
        init = jax.jit(functools.partial(models.mlp_init, sizes=sizes))
        data = models.classification(n, sizes[0], sizes[-1])
        yield f"MLP {'-'.join(map(str, sizes))}, {n} rows, {steps} steps", models.mlp_loss, init, data, steps


def flops(params, steps):
    """In the steps' matrix products: one forward and two backward for each layer, but none for the data's gradient."""
    sizes = [layer["w"].size for layer in params] if isinstance(params, list) else [params.size]
    return 2 * BATCH * (3 * sum(sizes) - sizes[0]) * steps * len(RATES) * SEEDS


def product_rate(size, count):
    """Flops a second in `count` independent square products."""
    A, product = jnp.ones((count, size, size)), jax.jit(lambda A: A @ A)
    return 2 * count * size**3 / race({"product": lambda: product(A)})["product"].warm


def main():
    rows = []
    for name, loss, init, data, steps in cases():
        times = race(contestants(loss, init, data, steps), rounds=4, seconds=2)
        ours, flat, nested = times.values()
        # The batches differ, so the answers agree as two sets of seeds do.
        np.testing.assert_allclose(ours.answer[:12].mean(1), flat.answer[:12].mean(1), rtol=0.05)
        ratios = (f"{peer.warm / ours.warm:.1f}x" for peer in (flat, nested))
        rate = flops(init(jax.random.key(0)), steps) / ours.warm
        rows.append([name, *map(both, times.values()), *ratios, f"{rate / 1e9:.0f}"])
    print(table(["Sweep", "jaxgd", "optax, flat", "optax, nested", "over flat", "over nested", "GFLOP/s"], rows))
    print(
        f"\nMatrix products alone reach {product_rate(2048, 1) / 1e9:.0f} GFLOP/s at size 2048, "
        f"and {product_rate(32, 512) / 1e9:.0f} GFLOP/s at the size of these, 32."
    )


if __name__ == "__main__":
    main()
