"""The runs whose first `STORED_STEPS` steps are kept as checkpoints, in a folder for each format.

Release 0.1.0 wrote the folders of format 1. It also wrote `format_1/expected.npz`, with what it returned for each run
at the stored steps and at `FINAL_STEPS`. Release 0.2.0 wrote those of format 2, and `format_2/scored.npz`.
`write_format.py` wrote those of format 3.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from jaxgd import minimize, problems, sweep

FINAL_STEPS = 64
X = (np.arange(120, dtype=np.float32).reshape(40, 3) ** 2 % 17 - 8) / 4
Y = np.arange(40, dtype=np.float32) % 5 - 2 + X[:, 0]
X0 = {"b": np.float32(0.5), "w": np.ones(3, np.float32)}
BATCHES = {"data": (X, Y), "batch_size": 4, "record_every": 8}
RATES = {"learning_rate": [1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.02, 0.03, 0.05]}


def loss(params, batch, power=2, l2=0.0):
    return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** power) + l2 * params["w"] @ params["w"]


def noisy_loss(params, batch, *, key):
    return loss(params, batch) + 0.1 * jax.random.normal(key) * params["b"]


def scaled_loss(params, batch, scale):
    return scale * loss(params, batch)


def valley(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def averaged_fista():
    return jaxgd.averaged(jaxgd.nag(0.01, prox=jaxgd.prox.l1(0.1)))


RUNS = {
    "minibatches": lambda **more: minimize(noisy_loss, X0, jaxgd.sgd(0.01, 0.9), seed=3, **BATCHES, **more),
    "epochs": lambda **more: minimize(scaled_loss, X0, jaxgd.gd(0.01), args=(3,), sampling="epochs", **BATCHES, **more),
    "optax": lambda **more: minimize(loss, X0, optax.adam(0.05), record=lambda p: {"w": p["w"]}, **BATCHES, **more),
    "averaged_prox": lambda **more: minimize(loss, X0, averaged_fista(), **BATCHES, **more),
    "default": lambda **more: minimize(valley, [-1.2, 1.0], record_every=8, **more),
    "l1": lambda **more: minimize(problems.least_squares(X, Y, l1=0.1, intercept=True), record_every=1, **more),
    "l2": lambda **more: minimize(problems.logistic(X, Y > 0, l2=0.01, intercept=True), record_every=1, **more),
    "sweep": lambda **more: sweep(
        loss,
        X0,
        jaxgd.sgd,
        {"learning_rate": [0.001, 0.01], "momentum": [None, 0.5], "l2": [0, 1]},
        seeds=2,
        **BATCHES,
        **more,
    ),
    "pruned": lambda **more: sweep(loss, X0, jaxgd.gd, RATES, seeds=2, prune=True, **BATCHES, **more),
}
STORED_STEPS = dict.fromkeys(RUNS, 24) | {"l1": 1, "l2": 2, "pruned": 40}

# These end before their second check. `format_1/between.npz` has what that release returned for them.
SHORT = {"data": (X, Y), "batch_size": 4, "steps": 37}
BETWEEN_CHECKS = {
    "adam": lambda **more: minimize(loss, X0, optax.adam(0.05), **SHORT, **more),
    "nag": lambda **more: minimize(loss, X0, optax.chain(optax.clip(1.0), jaxgd.nag(0.01)), **SHORT, **more),
    "prox": lambda **more: minimize(loss, X0, jaxgd.nag(0.01, 0.9), prox=jaxgd.prox.l1(0.3), **SHORT, **more),
    "averaged": lambda **more: minimize(loss, X0, averaged_fista(), **SHORT, **more),
    "pruned": lambda **more: sweep(loss, X0, jaxgd.heavy_ball, RATES, prune=True, **SHORT, **more),
}


def validation_loss(params):
    return loss(params, (X[::3], Y[::3] + 1))


def held_out_loss(params, held_out):
    return loss(params, held_out)


def centred_loss(params, batch, *, model_state):
    """Its state is a moving mean of the features, as BatchNorm's is."""
    mean = 0.9 * model_state["mean"] + 0.1 * batch[0].mean(0)
    state = {"mean": mean, "count": model_state["count"] + 1}
    return loss(params, (batch[0] - mean, batch[1])), (state, {"bias": params["b"] - batch[1].mean()})


def batches():
    return ((X[i % 37 :][:4], Y[i % 37 :][:4]) for i in itertools.count())


# Runs with a score. `format_2/scored.npz` has what release 0.2.0 returned for them, half-way and after `SCORED_STEPS`.
SCORED_STEPS = 400
WATCHED = BATCHES | {"score": validation_loss}
STATEFUL = {"model_state": {"mean": np.zeros(3, np.float32), "count": 0}, "has_aux": True}
LASSO = problems.least_squares(X, Y)
SCORED = {
    "score": lambda **more: minimize(loss, X0, optax.adam(0.01), **WATCHED | {"record_every": None}, **more),
    "patience": lambda **more: minimize(loss, X0, jaxgd.gd(0.02), patience=20, **WATCHED, **more),
    "model_state": lambda **more: minimize(centred_loss, X0, jaxgd.sgd(0.003, 0.9), **STATEFUL, **WATCHED, **more),
    "iterator": lambda **more: minimize(loss, X0, jaxgd.gd(0.01), data=batches(), score=validation_loss, **more),
    "pruned": lambda **more: sweep(centred_loss, X0, jaxgd.gd, RATES, prune=True, **STATEFUL, **WATCHED, **more),
    "folds": lambda **more: sweep(
        loss, X0, optax.adam, {"learning_rate": [0.003, 0.01]}, folds=3, score=held_out_loss, **BATCHES, **more
    ),
    "path": lambda **more: sweep(LASSO, grid={"l1": [0.01, 0.1, 1.0]}, folds=2, tol=1e-5, record_every=1, **more),
}
