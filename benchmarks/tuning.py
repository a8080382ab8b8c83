"""The headline: the time from a fresh process to a tuned network, against Optuna over a jitted optax scan.

Both try 64 settings of AdamW with cosine decay, on 2 seeds, for up to 8192 steps, and both prune. Imports and the
loading of data are left out of the times.
"""

import functools
import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import duration, in_fresh_process, once, table

SETTINGS, SEEDS, STEPS, BATCH, SEGMENTS = 64, 2, 8192, 32, 8
RANGES = {"learning_rate": (1e-4, 1e-1), "weight_decay": (1e-4, 1.0)}
REPEATS = 3


def task(name):
    if name == "digits":
        return *models.digits(), (64, 32, 10)
    X, y = map(np.asarray, models.classification(6000, 32, 5))
    return (X[:4000], y[:4000]), (X[4000:], y[4000:]), (32, 64, 5)


def adamw(learning_rate, weight_decay):
    return optax.adamw(optax.cosine_decay_schedule(learning_rate, STEPS), weight_decay=weight_decay)


def with_jaxgd(train, validation, sizes, repeat):
    rng = np.random.default_rng(repeat)
    settings = [{name: np.exp(rng.uniform(*np.log(span))) for name, span in RANGES.items()} for _ in range(SETTINGS)]
    init = jax.jit(functools.partial(models.mlp_init, sizes=sizes))
    options = {"data": train, "batch_size": BATCH, "steps": STEPS, "seeds": SEEDS, "prune": True}
    runs = jaxgd.sweep(
        models.mlp_loss, init, adamw, settings, score=lambda p: models.mlp_loss(p, validation), **options
    )
    return runs.best().score


def with_optuna(train, validation, sizes, repeat):
    """TPE and Hyperband on all cores. One program, with the seeds mapped and the settings traced, serves all."""
    import optuna

    train, validation = jax.device_put((train, validation))

    @jax.jit
    def start():
        params = jax.vmap(lambda seed: models.mlp_init(jax.random.key(seed), sizes))(jnp.arange(SEEDS))
        return params, jax.vmap(adamw(1.0, 0.0).init)(params)

    @jax.jit
    def segment(carry, setting, indices, train, validation):
        def lane(carry, indices):
            def step(carry, index):
                return models.optax_step(adamw(**setting), models.mlp_loss, *carry, [x[index] for x in train])

            carry, losses = jax.lax.scan(step, carry, indices)
            return carry, models.mlp_loss(carry[0], validation), losses

        carry, scores, losses = jax.vmap(lane)(carry, indices)
        return carry, scores.mean(), losses

    shape = SEGMENTS, SEEDS, STEPS // SEGMENTS, BATCH
    indices = list(map(jax.device_put, np.random.default_rng(0).integers(len(train[0]), size=shape, dtype=np.int32)))

    def objective(trial):
        setting, carry = {name: trial.suggest_float(name, *span, log=True) for name, span in RANGES.items()}, start()
        for done, rows in enumerate(indices, 1):
            carry, score, _ = segment(carry, setting, rows, train, validation)
            trial.report(float(score), done)
            if done < SEGMENTS and trial.should_prune():
                raise optuna.TrialPruned
        return float(score)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=SEGMENTS)
    study = optuna.create_study(study_name="mlp", sampler=optuna.samplers.TPESampler(seed=repeat), pruner=pruner)
    study.optimize(objective, n_trials=SETTINGS, n_jobs=os.process_cpu_count())
    return study.best_value


def main():
    rows = []
    for name, label in (("digits", "MLP 64-32-10, digits"), ("synthetic", "MLP 32-64-5, 4000 synthetic rows")):
        trials = [
            [in_fresh_process(__spec__.name, who, name, i) for who in ("jaxgd", "optuna")] for i in range(REPEATS)
        ]
        (ours, our_score), (theirs, their_score) = np.mean(trials, 0)
        scores = f"{our_score:.4f}", f"{their_score:.4f}", f"{our_score / their_score - 1:+.1%}"
        rows.append([label, duration(ours), duration(theirs), f"{theirs / ours:.1f}x", *scores])
    print(table(["Tuning, cold", "jaxgd", "Optuna", "Ratio", "Our validation loss", "Optuna's", "Ours is"], rows))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        import optuna  # noqa: F401

        who, name, repeat = sys.argv[1:]
        inputs = task(name)
        jax.devices()
        print(json.dumps(once(lambda: globals()[f"with_{who}"](*inputs, int(repeat)))))
