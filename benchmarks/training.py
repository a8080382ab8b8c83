"""Iterators, and sweeps too large for memory at once."""

import functools
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import both, duration, once, race, table


def network(n, sizes):
    return models.classification(n, sizes[0], sizes[-1]), jax.jit(functools.partial(models.mlp_init, sizes=sizes))


def iterator(sizes, batch_size, steps):
    data, init = network(4096, sizes)
    (X, y), x0, tx = map(np.asarray, data), init(jax.random.key(0)), optax.sgd(0.01, 0.9)
    step = jax.jit(functools.partial(models.optax_step, tx, models.mlp_loss))

    def batches():
        for t in range(steps):
            rows = slice(first := t * batch_size % len(X), first + batch_size)
            yield X[rows], y[rows]

    def loop():
        params, state = x0, tx.init(x0)
        for batch in batches():
            (params, state), _ = step(params, state, batch)
        return params

    def ours():
        return jaxgd.minimize(models.mlp_loss, x0, jaxgd.sgd(0.01, 0.9), data=batches(), steps=steps).params

    ours, peer = race({"ours": ours, "loop": loop}, rounds=3).values()
    np.testing.assert_allclose(*(models.mlp_loss(timing.answer, data) for timing in (ours, peer)), rtol=0.02)
    return [
        f"MLP {'-'.join(map(str, sizes))}, batches of {batch_size}",
        both(ours),
        both(peer),
        f"{peer.warm / ours.warm:.1f}x",
    ]


def iterators():
    rows = [iterator((20, 16, 3), 16, 5000), iterator((64, 32, 10), 32, 5000), iterator((64, 128, 128, 10), 64, 2000)]
    print(table(["Fed by an iterator", "jaxgd", "Python loop", "Ratio"], rows))


def many_lanes():
    rates = {"learning_rate": np.geomspace(1e-4, 1, 2500)}
    data = models.classification(2000, 50)
    return jaxgd.sweep(
        models.logistic_loss, np.zeros(50), jaxgd.heavy_ball, rates, data=data, batch_size=32, steps=2000, seeds=4
    )


def wide_activations():
    data, init = network(50_000, (16, 512, 4))  # the hidden layer alone is 102 MB for each lane
    return jaxgd.sweep(models.mlp_loss, init, jaxgd.gd, {"learning_rate": jnp.logspace(-3, 0, 512)}, data=data, steps=1)


def large_sweeps():
    rows = []
    for name, job in (
        ("10,000 lanes, 2000 steps", "many_lanes"),
        ("512 lanes with 52 GB of activations, 1 step", "wide_activations"),
    ):
        seconds, peak = map(float, subprocess.check_output([sys.executable, "-m", "benchmarks.training", job]).split())
        rows.append([name, duration(seconds), f"{peak / 1e6:.1f} GB"])
    print(table(["Large sweep", "First call", "Peak memory of the process"], rows))


def main():
    for part in (iterators, large_sweeps):
        part()
        print()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:  # one job in a process of its own, for its peak memory
        print(once(globals()[sys.argv[1]])[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
