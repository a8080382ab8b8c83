"""Store checkpoints of today's format for later releases to open: `python -m tests.drivers.write_format`.

Run it once, when the format changes. Beside them goes `expected.npz`, with what each run held and went on to.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import jaxgd
from jaxgd.storage.saves import FORMAT
from tests.drivers.released_runs import BATCHES, RUNS, SCORED, SCORED_STEPS, X0, loss


def diverging(**more):
    def adam(bad_step):
        return optax.adam(lambda t: jax.numpy.where(t == bad_step, np.nan, 0.01))

    return jaxgd.sweep(loss, X0, adam, {"bad_step": [50.0, 204.0, 1e9]}, **BATCHES | {"record_every": None}, **more)


def large(**more):
    """Its parameters are too large to be packed."""
    return jaxgd.minimize(lambda x: ((x - 1) ** 2).sum(), np.zeros(17_000), jaxgd.gd(0.002), **more)


def with_expressions(**more):
    """Its save has the digests of expressions, which a save of format 3 may lack."""
    return jaxgd.minimize(loss, X0, optax.adamw(0.01), **BATCHES, **more)


def continued(**more):
    earlier = RUNS["optax"](steps=21)
    return jaxgd.minimize(loss, earlier, optax.adam(0.002), record=lambda p: {"w": p["w"]}, **BATCHES, **more)


KEPT = SCORED | {name: RUNS[name] for name in ("minibatches", "epochs", "averaged_prox", "sweep")}
KEPT |= {"diverging": diverging, "large": large, "continued": continued, "expressions": with_expressions}
# The runs that no smaller `steps` can stop half-way, and the row at which they are interrupted instead.
INTERRUPTED = {"pruned": lambda row: row["step"] == 184, "path": lambda row: row["hyperparams"]["l1"] == 0.1}


def figures(result):
    leaves = [np.reshape(x, (*np.shape(result.value), -1)) for x in jax.tree.leaves(result.params)]
    fields = {name: np.asarray(getattr(result, name)) for name in ("steps", "status", "value", "score")}
    return fields | {"params": np.concatenate(leaves, -1)} | {f"history/{k}": x for k, x in result.history.items()}


def store(name, folder):
    def interrupt(row):
        if INTERRUPTED[name](row):
            raise KeyboardInterrupt

    options = {"steps": SCORED_STEPS, "callback": interrupt} if name in INTERRUPTED else {"steps": 203}
    with contextlib.suppress(KeyboardInterrupt):
        KEPT[name](checkpoint=jaxgd.Checkpoint(folder, keep=1), **options)


if __name__ == "__main__":
    home, expected = Path(__file__).with_name(f"format_{FORMAT}"), {}
    home.mkdir()
    for name, run in KEPT.items():
        store(name, home / name)
        with tempfile.TemporaryDirectory() as scratch:
            final = run(steps=SCORED_STEPS, checkpoint=shutil.copytree(home / name, Path(scratch, "copy")))
        for moment, result in (("stored", jaxgd.load(home / name)), ("final", final)):
            expected |= {f"{name}/{moment}/{field}": x for field, x in figures(result).items()}
    for note in home.rglob("commit_success.txt"):  # orbax names the folder there
        note.write_text("Checkpoint commit was successful")
    np.savez_compressed(home / "expected.npz", **expected)
