import itertools
import json
import shutil
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Status, minimize, sweep
from jaxgd.drivers.checkpoint.saver import Saver
from jaxgd.drivers.host.runner import Runner
from tests.drivers.common import DATA, W0, X, Y, assert_same, bowl, keep, squares

ROOT = Path(__file__).parents[2]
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
    starts, advance = [], Runner.advance
    monkeypatch.setattr(Runner, "advance", lambda self, *a, **k: starts.append(self.t) or advance(self, *a, **k))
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
        if next(calls) == 1:
            raise KeyboardInterrupt
        return False

    whole, calls = swept(400, prune=True), iter(range(99))
    monkeypatch.setattr(Saver, "is_due", interrupt)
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
        ({"optimizer": optax.adam(0.01, b2=0.99)}, "optimizer"),
        ({"objective": lambda w, batch: 2 * squares(w, batch)}, "objective"),
        ({"optimizer": optax.adam(lambda t: jnp.where(t < 60, 0.01, 0.02))}, "optimizer"),
        ({"optimizer": optax.adamw(0.01)}, "optimizer"),
        ({"objective": lambda w, batch: squares(w, batch) + 1e-3 * w @ w}, "objective"),
        ({"prox": jaxgd.prox.l1(0.1)}, "prox"),
        ({"record": None}, "record"),
        ({"steps": 50}, "already at step 100"),
    ],
)
@pytest.mark.slow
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


@pytest.mark.slow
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
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format": 4}))
    with pytest.raises(ValueError, match="format 4"):
        run(100, checkpoint=tmp_path / "later")


@pytest.mark.parametrize("job", [run, swept])
def test_every_and_keep_say_which_saves_load_opens(job, tmp_path):
    job(250, checkpoint=jaxgd.Checkpoint(tmp_path, every=100, keep=None))
    job(520, checkpoint=jaxgd.Checkpoint(tmp_path, every=100, keep=5))
    for step in (250, 300, 400, 500, 520):
        assert_same(jaxgd.load(tmp_path, step=step).params, job(step).params)
    assert np.max(jaxgd.load(tmp_path).steps) == 520
    with pytest.raises(ValueError, match=r"has kept, \[250, 300, 400, 500, 520\]; got 200"):
        jaxgd.load(tmp_path, step=200)


def test_every_save_of_a_path_opens(tmp_path):
    lasso = jaxgd.problems.logistic(X, Y > 0)
    runs = sweep(lasso, grid={"l1": [0.1, 0.03, 0.01]}, checkpoint=jaxgd.Checkpoint(tmp_path, every=1, keep=None))
    steps = range(1, runs.steps.sum() + 1)
    assert [jaxgd.load(tmp_path, step=step).steps.sum() for step in steps] == list(steps)


def test_slips_with_a_folder_are_named(saved):
    with pytest.raises(ValueError, match="is one save of a folder"):
        jaxgd.load(saved / "step_100")
    with pytest.raises(ValueError, match="did not start from this Result"):
        run(10, x0=jaxgd.load(saved), checkpoint=saved)


def test_every_may_be_a_time(tmp_path):
    def batches():
        for i in range(6):
            yield X[i : i + 8], Y[i : i + 8]

    for every, saves in ((timedelta(hours=1), 1), (timedelta(microseconds=1), 4)):
        policy = jaxgd.Checkpoint(tmp_path / str(saves), every, keep=None)
        run(6, data=batches(), batch_size=None, record_every=2, callback=lambda row: None, checkpoint=policy)
        assert len(list(policy.folder.iterdir())) == saves


@pytest.mark.parametrize(
    "bad",
    [
        {"every": 0},
        {"every": 2.5},
        {"every": "1h"},
        {"every": timedelta(0)},
        {"keep": 0},
        {"keep": True},
        {"folder": 3},
    ],
    ids=str,
)
def test_a_bad_policy_is_refused_at_once(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))}.*got"):
        jaxgd.Checkpoint(**{"folder": "anywhere"} | bad)


def test_a_result_goes_on_with_other_numbers_in_a_new_folder(saved, tmp_path):
    def go_on(steps, **options):
        stream = ((X[i : i + 8], Y[i : i + 8]) for i in range(190))
        options = {"x0": jaxgd.load(saved), "optimizer": optax.adam(0.002), "record_every": 30} | options
        return run(steps, data=stream, batch_size=None, **options)

    for steps in (7, 70, 150):
        result = go_on(steps, checkpoint=tmp_path)
        assert result.steps == 100 + steps
        assert_same(result, go_on(steps))
    with pytest.raises(ValueError, match=r"earlier run.*100, and is 101"):
        go_on(150, checkpoint=tmp_path, x0=run(101))


@pytest.mark.parametrize("job", [run, swept])
@pytest.mark.slow
def test_what_a_callback_stopped_goes_on_without_one(job, tmp_path):
    def stop(row):
        return row["step"] == {1e-4: 20, 0.1: 60}.get(row.get("hyperparams", {}).get("learning_rate"), 40)

    stopped = job(100, record_every=20, callback=stop, checkpoint=tmp_path)
    assert Status.STOPPED in np.ravel(stopped.status)
    assert_same(job(100, record_every=20, checkpoint=tmp_path), job(100, record_every=20))


def test_lanes_that_pruning_has_left_behind_are_refused(tmp_path):
    options = {"record_every": 20, "prune": True, "checkpoint": tmp_path}
    swept(400, callback=lambda row: row["seed"] == 0 and row["step"] == 20, **options)
    with pytest.raises(ValueError, match="pass that callback again"):
        swept(400, **options)


def test_a_sweep_loads_with_its_axes_in_order(tmp_path):
    grid = {"learning_rate": [0.1, 0.2, 0.3], "b1": [0.5, 0.9]}
    runs = sweep(bowl, 0.0, optax.adam, grid, steps=2)
    runs.save(tmp_path)
    loaded = jaxgd.load(tmp_path)
    assert list(loaded.grid.items()) == list(grid.items())
    assert str(loaded) == str(runs)


@pytest.mark.parametrize("keys", [np.arange(2), np.array(["a", "b"]), np.array([0.5, 1.5])])
def test_keys_from_numpy_load(keys, tmp_path):
    result = minimize(lambda p: sum(map(bowl, p.values())), dict.fromkeys(keys, 0.0), jaxgd.gd(0.1), steps=1)
    result.save(tmp_path)
    assert jaxgd.load(tmp_path).params == result.params


def test_keys_and_narrow_floats_in_the_state(tmp_path):
    optimizer = optax.chain(optax.add_noise(0.01, 0.5, 0), jaxgd.sgd(0.01, 0.9, accumulator_dtype=jnp.bfloat16))
    run(50, optimizer=optimizer, checkpoint=tmp_path)
    assert_same(run(100, optimizer=optimizer, checkpoint=tmp_path).history, run(100, optimizer=optimizer).history)


@pytest.mark.parametrize("count", [1, 200, 700])
def test_an_iterator_that_fails_leaves_a_checkpoint(count, tmp_path):
    def batches(count):
        yield from ((X[i % 190 :][:8], Y[i % 190 :][:8]) for i in range(count))
        raise OSError("disk")

    with pytest.raises(OSError, match="disk") as caught:
        run(900, data=batches(count), batch_size=None, checkpoint=tmp_path)
    assert caught.value.result.steps == jaxgd.load(tmp_path).steps == count
    assert_same(*(run(900, data=batches(900), batch_size=None, checkpoint=folder) for folder in (tmp_path, None)))


def test_the_order_of_the_grid_counts(tmp_path):
    swept(10, checkpoint=tmp_path, grid={"learning_rate": [0.1, 0.2], "momentum": [0.3, 0.4]})
    with pytest.raises(ValueError, match="grid"):
        swept(10, checkpoint=tmp_path, grid={"momentum": [0.3, 0.4], "learning_rate": [0.1, 0.2]})


def test_the_same_run_is_known_through_jit_and_fresh_functions(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "copy")
    resumed = run(130, checkpoint=folder, objective=jax.jit(squares), optimizer=optax.adam(0.01))
    np.testing.assert_allclose(resumed.params, run(130).params, rtol=1e-5)


def test_one_changed_entry_behind_a_jit_is_another_run(tmp_path):
    def closing_over(y):
        return jax.jit(lambda w: jnp.mean((w - y) ** 2))

    y = np.linspace(0, 1, 100_000, dtype=np.float32)
    minimize(closing_over(y), 0.0, jaxgd.gd(0.1), steps=3, checkpoint=tmp_path)
    assert minimize(lambda w: jnp.mean((w - y) ** 2), 0.0, jaxgd.gd(0.1), steps=4, checkpoint=tmp_path).steps == 4
    with pytest.raises(ValueError, match="arrays that the objective reads"):
        minimize(closing_over(np.where(y == 1, 0.999, y)), 0.0, jaxgd.gd(0.1), steps=5, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("setting", "name"), [(lambda: jax.enable_x64(True), "x64"), (lambda: jax.default_prng_impl("rbg"), "prng_impl")]
)
def test_another_setting_of_jax_is_named(saved, setting, name):
    with setting(), pytest.raises(ValueError, match=f"another setting of jax_.*{name}"):
        run(200, checkpoint=saved)


def test_a_folder_has_one_run_at_a_time(tmp_path):
    def second_run(row):
        with pytest.raises(ValueError, match="in use by another run"):
            run(10, checkpoint=tmp_path)
        refusals.append(row["step"])

    refusals = []
    run(10, checkpoint=tmp_path, callback=second_run, record_every=10)
    assert refusals == [0, 10]


def test_a_remote_path_makes_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="remote path"):
        run(10, checkpoint="gs://bucket/run")
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_loads_as_its_result_and_goes_on(saved):
    loaded = jaxgd.load(saved)
    assert_same(loaded, run(100))
    assert (loaded.status, loaded.steps) == (Status.FINISHED, 100)
    assert loaded.state.opt_state[0].count == 100
    assert_same(run(50, x0=loaded).params, run(150).params)
    assert_same(run(50, x0=loaded, optimizer=optax.adam(0.0)).params, loaded.params)
    with pytest.raises(ValueError, match=r"checkpoint.*does not replace"):
        loaded.save(saved)


class Pair(NamedTuple):
    w: Any
    activation: Any


def test_save_keeps_containers_and_like_gives_the_rest(tmp_path):
    x0 = {"layers": [(np.ones(2), jnp.bfloat16(1))], "flag": True, "by/name": {3: 0.5, 4: None}}
    result = minimize(lambda p: bowl(p["layers"][0][0], 2.0), x0, jaxgd.gd(0.1), steps=2)
    result.save(tmp_path)
    assert jax.tree.structure(jaxgd.load(tmp_path).params) == jax.tree.structure(result.params)
    assert_same(jaxgd.load(tmp_path), result)

    x0 = Pair(np.ones(2), jnp.tanh)
    result = minimize(lambda p: p.activation(p.w).sum(), x0, jaxgd.gd(0.1), steps=1)
    result.save(tmp_path)  # in place of the first
    with pytest.raises(ValueError, match="like is needed"):
        jaxgd.load(tmp_path)
    with pytest.raises(ValueError, match="like must have the structure"):
        jaxgd.load(tmp_path, like={"v": 0})
    loaded = jaxgd.load(tmp_path, like=x0).params
    assert (type(loaded), loaded.activation) == (Pair, jnp.tanh)
    np.testing.assert_array_equal(loaded.w, result.params.w)


def test_a_sweep_loads_from_save_and_from_its_checkpoint(tmp_path):
    runs = swept(50, checkpoint=tmp_path / "run")
    runs.save(tmp_path / "saved")
    for name in ("run", "saved"):
        loaded = jaxgd.load(tmp_path / name)
        assert_same(loaded, runs)
        assert (loaded.grid, loaded.best().hyperparams, str(loaded)) == (runs.grid, runs.best().hyperparams, str(runs))


def test_a_sweep_that_does_not_prune_may_get_another_score(tmp_path):
    swept(50, checkpoint=tmp_path, score=jnp.sum)
    runs = swept(50, checkpoint=tmp_path, score=jnp.max)
    np.testing.assert_array_equal(runs.score[:4], runs.params[:4].max(-1))
    assert np.isnan(runs.history["score"][..., 0]).all()


def test_another_schedule_of_svrg_is_another_run(tmp_path):
    run(5, optimizer=jaxgd.svrg(optax.constant_schedule(0.02)), checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its optimizer"):
        run(9, optimizer=jaxgd.svrg(optax.constant_schedule(0.01)), checkpoint=tmp_path)
