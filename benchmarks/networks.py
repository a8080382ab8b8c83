"""Networks, warm: sweeps of MLPs against scans on all the cores, and a validated transformer against a Python loop."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import duration, race, table

BATCH = 32
ROWS = 8  # of history, at each of which both sides validate
WIDTHS = 1, 4, 16  # the lanes that the peer maps in one program

# The layers, the rows, the lanes and the steps.
SWEEPS = [
    ((24, 32, 10), 4000, 32, 8000),
    ((100, 96, 10), 4000, 32, 4000),
    ((196, 192, 64, 10), 4000, 32, 1200),
    ((784, 448, 96, 10), 4000, 32, 400),
]
# The width, the training rows and the steps.
TRANSFORMERS = [(64, 4000, 300)]


def mlp_sweep(sizes, rows, lanes, steps, rounds):
    X, y = models.classification(rows + 500, sizes[0], sizes[-1])
    train, validation = (X[:rows], y[:rows]), (X[rows:], y[rows:])
    params = models.mlp_init(jax.random.key(0), sizes)
    rates = np.geomspace(1e-4, 3e-3, lanes).astype(np.float32)

    def score(params):
        return models.mlp_loss(params, validation)

    def lane(rate, params, train, validation):
        tx = optax.adamw(rate)

        def step(carry, index):
            return models.optax_step(tx, models.mlp_loss, *carry, [x[index] for x in train])

        def row(carry, indices):
            carry, losses = jax.lax.scan(step, carry, indices)
            return carry, (models.mlp_loss(carry[0], validation), losses)

        indices = jax.random.randint(jax.random.key(0), (ROWS, steps // ROWS, BATCH), 0, rows)
        carry, (scores, losses) = jax.lax.scan(row, (params, tx.init(params)), indices)
        return scores[-1], carry[0], losses, models.mlp_loss(params, validation), scores

    def scans(width, program, rates):
        def run(part):
            return np.ravel(program(part if width > 1 else part[0], params, train, validation)[0])

        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            return np.concatenate(list(pool.map(run, rates.reshape(-1, width))))

    def ours():
        options = {"data": train, "batch_size": BATCH, "steps": steps, "score": score, "record_every": steps // ROWS}
        return jaxgd.sweep(models.mlp_loss, params, optax.adamw, {"learning_rate": rates}, **options).score[:, 0]

    programs = {width: jax.jit(jax.vmap(lane, (0, None, None, None)) if width > 1 else lane) for width in WIDTHS}
    peers = {width: functools.partial(scans, width, program) for width, program in programs.items()}
    trials = race({width: functools.partial(peer, rates[:32]) for width, peer in peers.items()}, rounds=1, seconds=0)
    width = min(WIDTHS, key=lambda width: trials[width].warm)
    mine, peer = race({"ours": ours, "peer": lambda: peers[width](rates)}, rounds).values()
    np.testing.assert_allclose(mine.answer.mean(), peer.answer.mean(), rtol=0.05)  # the batches differ
    weights = sum(x.size for x in jax.tree.leaves(params))
    name = f"{'-'.join(map(str, sizes))}, {weights:,} weights"
    return [name, rows, lanes, steps, duration(mine.warm), duration(peer.warm), width, f"{peer.warm / mine.warm:.2f}x"]


def transformer(width, rows, steps, rounds, every=50):
    train, validation = models.sequences(rows), models.sequences(256, seed=1)
    params, tx, batch_size = models.transformer_init(jax.random.key(0), width), optax.adamw(1e-3), 16
    indices = np.random.default_rng(0).integers(rows, size=(steps, batch_size), dtype=np.int32)
    validate = jax.jit(models.transformer_loss)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, train, index):
        return models.optax_step(tx, models.transformer_loss, *carry, train[index])

    def loop():
        carry, losses, scores = (jax.tree.map(jnp.copy, params), tx.init(params)), [], [validate(params, validation)]
        for t, index in enumerate(indices, 1):
            carry, loss = step(carry, train, index)
            losses.append(loss)
            if t % every == 0:
                scores.append(validate(carry[0], validation))
        return scores[-1]

    def ours():
        options = {"data": train, "batch_size": batch_size, "steps": steps, "record_every": every}
        score = functools.partial(models.transformer_loss, tokens=validation)
        return jaxgd.minimize(models.transformer_loss, params, tx, score=score, **options).score

    mine, peer = race({"ours": ours, "loop": loop}, rounds).values()
    np.testing.assert_allclose(mine.answer, peer.answer, rtol=0.1)
    return [width, rows, steps, duration(mine.warm), duration(peer.warm), f"{peer.warm / mine.warm:.2f}x"]


def main(sweeps, transformers, rounds=4):
    header = ["Sweep of an MLP", "Rows", "Lanes", "Steps", "jaxgd", "Scans", "Lanes in each", "Ratio"]
    print(table(header, [mlp_sweep(*case, rounds) for case in sweeps]), "\n")
    header = ["Transformer of width", "Rows", "Steps", "jaxgd", "Python loop", "Ratio"]
    print(table(header, [transformer(*case, rounds) for case in transformers]))


if __name__ == "__main__":
    main(SWEEPS, TRANSFORMERS)
