import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Status, minimize, sweep
from jaxgd.drivers import checkpoint
from jaxgd.drivers.host import Driver
from tests.drivers.common import DATA, W0, X, Y, assert_same, keep, squares

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("format_1")
ADAM = optax.adam(0.01)


def run(steps, **changes):
    arguments = {"objective": squares, "x0": W0, "optimizer": ADAM, "data": DATA, "batch_size": 64}
    return minimize(**arguments | {"steps": steps, "record": keep} | changes)


def swept(steps, **changes):
    grid = {"learning_rate": [1e-4, 1e-3, 0.01, 0.1, 0.5, 50.0]}
    options = {"grid": grid, "data": DATA, "batch_size": 64, "seeds": 2, "steps": steps}
    return sweep(squares, W0, jaxgd.heavy_ball, **options | changes)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("job", [run, swept])
def test_more_steps_give_the_uninterrupted_result(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (0, 333, 333, 9001):
        assert_same(job(steps, checkpoint="relative"), job(steps))


def test_saved_steps_are_not_run_again(tmp_path, monkeypatch):
    run(500, checkpoint=tmp_path)
    starts, advance = [], Driver._advance
    monkeypatch.setattr(Driver, "_advance", lambda self, *a, **k: starts.append(self.t) or advance(self, *a, **k))
    run(600, checkpoint=tmp_path)
    assert min(starts) == 500


def test_run_to_tol_and_iterator_go_on(tmp_path):
    options = {"tol": 1e-4, "batch_size": None}
    with pytest.warns(jaxgd.ConvergenceWarning):
        assert run(50, checkpoint=tmp_path / "a", **options).status is Status.OUT_OF_STEPS
    for _ in range(2):
        assert_same(run(5000, checkpoint=tmp_path / "a", **options), run(5000, **options))

    def streamed(steps, **options):
        return run(steps, data=((X[i : i + 8], Y[i : i + 8]) for i in range(190)), batch_size=None, **options)

    for steps in (70, 70, 150, 999, 999):
        assert_same(streamed(steps, checkpoint=tmp_path / "b"), streamed(steps))


def test_pruned_sweep_goes_on_after_ctrl_c(tmp_path, monkeypatch):
    def interrupt(self):
        if self.saved_at < 0 and next(calls) == 1:
            raise KeyboardInterrupt
        return False

    whole, calls = swept(400, prune=True), iter(range(99))
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", interrupt)
    with pytest.raises(KeyboardInterrupt):
        swept(400, prune=True, checkpoint=tmp_path)
    assert_same(swept(400, prune=True, checkpoint=tmp_path), whole)
    assert Status.PRUNED in whole.status


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run(100, checkpoint=folder)
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "seed"),
        ({"x0": W0 + 1}, "x0"),
        ({"x0": W0[:3], "data": (X[:, :3], Y)}, "shapes"),
        ({"data": (X, np.where(np.arange(200) == 77, -Y, Y))}, "data"),
        ({"data": (X[::-1], Y[::-1])}, "data"),
        ({"sampling": "epochs"}, "sampling"),
        ({"optimizer": jaxgd.gd(0.01)}, "optimizer"),
        ({"optimizer": optax.adam(0.01, b2=0.99)}, "optimizer"),
        ({"objective": lambda w, batch: 2 * squares(w, batch)}, "objective"),
        ({"record": None}, "record"),
        ({"steps": 50}, "already at step 100"),
    ],
)
def test_another_run_is_refused(saved, changes, cause):
    before = contents(saved)
    with pytest.raises(ValueError, match=f"{cause}.*left as it is"):
        run(**{"steps": 200, "checkpoint": saved} | changes)
    assert contents(saved) == before


def test_another_sweep_is_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="one is a sweep"):
        swept(100, checkpoint=saved)
    swept(100, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="grid"):
        swept(100, checkpoint=tmp_path, grid={"learning_rate": [1e-4, 1e-3, 0.02, 0.1, 0.5, 50.0]})


def test_damage_is_refused_or_harmless(saved, tmp_path):
    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    refused, files = 0, [path.relative_to(saved) for path in saved.rglob("*") if path.is_file()]
    for i, (file, damage) in enumerate(itertools.product(files, (flip, Path.unlink))):
        folder = shutil.copytree(saved, tmp_path / str(i))
        damage(folder / file)
        before = contents(folder)
        try:
            assert_same(run(100, checkpoint=folder), run(100))
        except ValueError as error:
            refused += "left as it is" in str(error)
            assert str(folder) in str(error)
        assert contents(folder) == before
    assert refused >= 6


def test_foreign_folder_and_later_format_are_refused(saved, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"notes\.txt"):
        run(100, checkpoint=tmp_path)
    about = shutil.copytree(saved, tmp_path / "later") / "step_100" / "about" / "metadata"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        run(100, checkpoint=tmp_path / "later")


def stored_runs(folder, steps):
    """The runs whose first 40 steps are kept in `format_1`. Every later release must go on from those folders."""
    grid = np.arange(24, dtype=np.float32).reshape(8, 3) % 7 - 3
    data, x0 = (grid, np.arange(8, dtype=np.float32)), np.ones(3, np.float32)
    options = {"data": data, "batch_size": 2, "steps": steps, "record_every": 10}
    fista = jaxgd.averaged(jaxgd.nag(0.01, prox=jaxgd.prox.l1(0.1)))
    rates = {"learning_rate": [0.001, 0.01]}
    problem = jaxgd.problems.logistic(grid, data[1] % 2, l2=0.1)
    return [
        minimize(squares, x0, fista, sampling="epochs", checkpoint=folder and folder / "run", **options),
        sweep(squares, x0, jaxgd.heavy_ball, rates, seeds=2, checkpoint=folder and folder / "sweep", **options),
        minimize(problem, steps=steps, record_every=10, checkpoint=folder and folder / "problem"),
    ]


def test_format_1_opens(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    for resumed, fresh in zip(stored_runs(folder, 60), stored_runs(None, 60), strict=True):
        np.testing.assert_allclose(resumed.params, fresh.params, atol=1e-4)
        np.testing.assert_allclose(resumed.history["value"], fresh.history["value"], rtol=1e-4)


VICTIM = """
import sys
from jaxgd.drivers import checkpoint, host
from tests.drivers.test_checkpoint import run
host.CHUNK_SECONDS, checkpoint.Checkpoint.is_due = 1e-3, lambda self: True  # so that most kills land in a save
run(10**9, checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_killed_at_random_moments(tmp_path):
    def latest():
        return max((int(p.name[5:]) for p in tmp_path.glob("step_*") if p.name[5:].isdigit()), default=-1)

    for delay in np.random.default_rng(0).uniform(0, 0.3, 3):
        before, victim = latest(), subprocess.Popen([sys.executable, "-c", VICTIM, tmp_path], cwd=ROOT)
        try:
            while latest() <= before:
                assert victim.poll() is None
                time.sleep(0.01)
            time.sleep(delay)
        finally:
            victim.kill()
            victim.wait()
    steps = latest() + 1000
    assert_same(run(steps, checkpoint=tmp_path), run(steps))
    assert [path.name for path in tmp_path.iterdir()] == [f"step_{steps}"]


def test_keys_and_narrow_floats_in_the_state(tmp_path):
    optimizer = optax.chain(optax.add_noise(0.01, 0.5, 0), jaxgd.sgd(0.01, 0.9, accumulator_dtype=jnp.bfloat16))
    run(50, optimizer=optimizer, checkpoint=tmp_path)
    assert_same(run(100, optimizer=optimizer, checkpoint=tmp_path).history, run(100, optimizer=optimizer).history)


def test_an_iterator_that_fails_leaves_a_checkpoint(tmp_path):
    def batches(count):
        yield from ((X[i % 190 :][:8], Y[i % 190 :][:8]) for i in range(count))
        raise OSError("disk")

    with pytest.raises(OSError, match="disk") as caught:
        run(900, data=batches(700), batch_size=None, checkpoint=tmp_path)
    assert (tmp_path / f"step_{caught.value.result.steps}").is_dir()
    assert caught.value.result.steps > 0
    assert_same(*(run(900, data=batches(900), batch_size=None, checkpoint=folder) for folder in (tmp_path, None)))


def test_the_order_of_the_grid_counts(tmp_path):
    swept(10, checkpoint=tmp_path, grid={"learning_rate": [0.1, 0.2], "momentum": [0.3, 0.4]})
    with pytest.raises(ValueError, match="grid"):
        swept(10, checkpoint=tmp_path, grid={"momentum": [0.3, 0.4], "learning_rate": [0.1, 0.2]})
