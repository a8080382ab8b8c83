"""A two-layer CNN, warm: one run and a sweep, against a Python loop over a jitted step and against vmap(scan)."""

import functools
import json
import resource
import sys

import jax
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import both, duration, in_fresh_process, once, race, table

STEPS, BATCH, ROWS = 200, 32, 256
FEW_STEPS = 20  # for vmap(scan), which is slow
RATES = np.geomspace(1e-3, 3e-2, 8).astype(np.float32)


def comparison():
    data, params = models.images(ROWS), jax.jit(models.cnn_init)(jax.random.key(0))
    indices = np.random.default_rng(0).integers(ROWS, size=(STEPS, BATCH), dtype=np.int32)
    options = {"data": data, "batch_size": BATCH, "steps": STEPS}
    loss = jax.jit(models.cnn_loss)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, rate, data, index):
        return models.optax_step(optax.sgd(rate), models.cnn_loss, params, state, [x[index] for x in data])

    def loop(rate):
        carry = jax.device_put(params, may_alias=False), optax.sgd(rate).init(params)
        for index in indices:
            carry, _ = step(*carry, rate, data, index)
        return loss(carry[0], data)

    def scanned(rate, params, data):
        key = jax.random.key(0)
        return models.trained_loss(optax.sgd(rate), models.cnn_loss, params, data, key, FEW_STEPS, BATCH)

    run = {
        "ours": lambda: jaxgd.minimize(models.cnn_loss, params, optax.sgd(0.01), **options).value,
        "loop": lambda: loop(0.01),
    }
    sweep = {
        "ours": lambda: jaxgd.sweep(models.cnn_loss, params, optax.sgd, {"learning_rate": RATES}, **options).value[
            :, 0
        ],
        "loop": lambda: np.array([loop(rate) for rate in RATES]),
    }
    rows = []
    for name, calls in (("One run", run), ("8 step sizes", sweep)):
        ours, peer = race(calls, rounds=1).values()
        np.testing.assert_allclose(np.ravel(ours.answer)[0], np.ravel(peer.answer)[0], rtol=0.1)
        rows.append([f"{name}, {STEPS} steps", "Python loop", both(ours), both(peer), f"{peer.warm / ours.warm:.2f}x"])
    mapped = jax.jit(jax.vmap(scanned, (0, None, None))).lower(RATES, params, data).compile()
    options["steps"] = FEW_STEPS
    peer, ours = once(lambda: mapped(RATES, params, data))[0], once(sweep["ours"])[0]
    rows.append(
        [f"8 step sizes, {FEW_STEPS} steps", "`jit(vmap(scan))`", duration(ours), duration(peer), f"{peer / ours:.0f}x"]
    )
    print(table(["A two-layer CNN", "Peer", "jaxgd", "The peer", "Ratio"], rows))


def many_images():
    params = models.cnn_init(jax.random.key(0))
    return jaxgd.minimize(
        models.cnn_loss, params, optax.adam(1e-3), data=models.images(60_000), batch_size=64, steps=50
    )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        comparison()
        peak = in_fresh_process(__spec__.name, "memory")
        print(f"\nTraining it on 60,000 images, with reports on them all, the process peaks at {peak / 1e6:.1f} GB.")
    else:
        many_images()
        print(json.dumps(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
