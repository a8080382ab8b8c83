"""First calls, each in a fresh process, against the same work written by hand. And the main job."""

import functools
import json
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.bare import lbfgs
from benchmarks.timing import duration, in_fresh_process, once, table

STEPS, BATCH, REPEATS = 1000, 32, 3
RATES = np.geomspace(1e-4, 1e-2, 16).astype(np.float32)


def network():
    data = models.classification(1797, 64, 10)
    params = jax.jit(functools.partial(models.mlp_init, sizes=(64, 32, 10)))(jax.random.key(0))

    def by_hand(rate, params, data):
        tx, key = optax.adam(rate), jax.random.key(0)
        return models.trained_loss(tx, models.mlp_loss, params, data, key, STEPS, BATCH)

    return params, data, by_hand, {"data": data, "batch_size": BATCH, "steps": STEPS}


def run():
    params, data, by_hand, options = network()
    return {
        "ours": lambda: jaxgd.minimize(models.mlp_loss, params, optax.adam(1e-3), **options).value,
        "theirs": lambda: jax.jit(by_hand)(1e-3, params, data)[0],
    }


def sweep():
    params, data, by_hand, options = network()
    return {
        "ours": lambda: jaxgd.sweep(models.mlp_loss, params, optax.adam, {"learning_rate": RATES}, **options).value[
            0, 0
        ],
        "theirs": lambda: np.asarray(jax.jit(jax.vmap(by_hand, (0, None, None)))(RATES, params, data)[0])[0],
    }


def fit():
    X, y = map(np.asarray, models.classification(569, 30))

    def by_hand(data):
        return models.logistic_loss(lbfgs(models.logistic_loss, jnp.zeros(30), data, 1e-4), data)

    return {
        "ours": lambda: jaxgd.minimize(jaxgd.problems.logistic(X, y, l2=1e-3)).value,
        "theirs": lambda: jax.jit(by_hand)((X, y)),
    }


def main_job():
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "jaxgd", "-o", f"{folder}/jaxgd.png"], check=True, capture_output=True)
        return time.perf_counter() - began


def main():
    cases = {
        "run": ("MLP 64-32-10, 1000 steps of Adam", "a jitted scan"),
        "sweep": ("The same for 16 step sizes", "its `vmap`"),
        "fit": ("A certified logistic fit, 569 x 30", "jitted `optax.lbfgs`"),
    }
    rows = []
    for case, labels in cases.items():
        trials = [[in_fresh_process(__spec__.name, case, who) for who in ("ours", "theirs")] for _ in range(REPEATS)]
        (ours, our_value), (theirs, their_value) = np.min(trials, 0)
        np.testing.assert_allclose(our_value, their_value, rtol=0.1)
        rows.append([*labels, duration(ours), duration(theirs), f"{theirs / ours:.2f}x"])
    print(table(["First call", "Peer", "jaxgd", "The peer", "Ratio"], rows))
    print(f"\n`python -m jaxgd` takes {duration(min(main_job() for _ in range(REPEATS)))}, imports included.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        call = globals()[sys.argv[1]]()[sys.argv[2]]
        jax.block_until_ready(jax.jit(jnp.tanh)(np.ones(3)))  # starts XLA
        seconds, value = once(call)
        print(json.dumps([seconds, float(value)]))
