"""Stored checkpoints of each format open, and go on as the release that wrote them would have."""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Status, minimize, sweep
from jaxgd.drivers.host.runner import Runner
from tests.drivers.common import squares
from tests.drivers.released_runs import (
    BATCHES,
    BETWEEN_CHECKS,
    FINAL_STEPS,
    RUNS,
    SCORED,
    SCORED_STEPS,
    STORED_STEPS,
    X0,
    loss,
    noisy_loss,
)
from tests.drivers.write_format import KEPT, figures

STORED = Path(__file__).with_name("format_1")
EXPECTED = dict(np.load(STORED / "expected.npz"))
DEFAULT_METHODS = ("default", "l1", "l2")


def flat(result):
    return np.concatenate([np.reshape(x, (*np.shape(result.value), -1)) for x in jax.tree.leaves(result.params)], -1)


@pytest.fixture
def first_steps(monkeypatch):
    """The step from which each chunk starts."""
    steps, call = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda self, *arguments: steps.append(self.t) or call(self, *arguments))
    return steps


@pytest.mark.parametrize("name", RUNS)
def test_it_opens_with_its_parameters_steps_and_history(name):
    loaded = jaxgd.load(STORED / f"mid_{name}", like=None if name in DEFAULT_METHODS else X0)
    got = {"params": flat(loaded), "steps": loaded.steps}
    got |= {"history_step": loaded.history["step"], "history_value": loaded.history["value"]}
    for field, values in got.items():
        np.testing.assert_array_equal(np.ravel(values), EXPECTED[f"{name}/stored/{field}"].ravel(), field)


@pytest.mark.parametrize(
    "stored", sorted(STORED.parent.glob("format_*/mid_*")), ids=lambda path: "/".join(path.parts[-2:])
)
@pytest.mark.slow
def test_it_goes_on(stored, tmp_path, first_steps):
    name, folder = stored.name.removeprefix("mid_"), shutil.copytree(stored, tmp_path / "copy")
    before = jaxgd.load(folder, like=None if name in DEFAULT_METHODS else X0)
    result = RUNS[name](steps=FINAL_STEPS, checkpoint=folder)
    assert min(first_steps) == STORED_STEPS[name]
    rows = before.history["value"]
    np.testing.assert_array_equal(result.history["value"][..., : rows.shape[-1]].ravel(), rows.ravel())
    if name in DEFAULT_METHODS:  # they start again from the stored parameters
        assert result.steps == FINAL_STEPS
        assert result.value <= EXPECTED[f"{name}/final/history_value"][-1] + 1e-6
    else:
        ran = result.status == Status.FINISHED
        assert np.sum(ran) >= 1
        np.testing.assert_allclose(flat(result)[ran], EXPECTED[f"{name}/final/params"][ran], rtol=1e-4, atol=1e-6)
    if name == "pruned":
        assert (result.status[before.status == Status.PRUNED] == Status.PRUNED).sum() >= 8
    np.testing.assert_array_equal(flat(jaxgd.load(folder)), flat(result))


def test_folders_of_finished_runs_go_on(tmp_path, first_steps):
    grid = np.arange(24, dtype=np.float32).reshape(8, 3) % 7 - 3
    data, x0 = (grid, np.arange(8, dtype=np.float32)), np.ones(3, np.float32)
    options = {"data": data, "batch_size": 2, "steps": 60, "record_every": 10}
    fista = jaxgd.averaged(jaxgd.nag(0.01, prox=jaxgd.prox.l1(0.1)))
    rates = {"learning_rate": [0.001, 0.01]}
    problem = jaxgd.problems.logistic(grid, data[1] % 2, l2=0.1)
    runs = {
        "run": lambda **more: minimize(squares, x0, fista, sampling="epochs", **options, **more),
        "sweep": lambda **more: sweep(squares, x0, jaxgd.heavy_ball, rates, seeds=2, **options, **more),
        "problem": lambda **more: minimize(problem, steps=60, record_every=10, **more),
    }
    for name, run in runs.items():
        first_steps.clear()
        resumed = run(checkpoint=shutil.copytree(STORED / name, tmp_path / name))
        assert min(first_steps) == 40
        np.testing.assert_allclose(resumed.params, run().params, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"objective": loss}, "objective"),
        ({"x0": X0 | {"b": 3.0}}, "x0"),
        ({"optimizer": jaxgd.sgd(0.01, 0.5)}, "hyperparameters"),
        ({"seed": 4}, "seed"),
    ],
)
def test_another_run_is_refused(changes, cause, tmp_path):
    folder = shutil.copytree(STORED / "mid_minibatches", tmp_path / "copy")
    arguments = {"objective": noisy_loss, "x0": X0, "optimizer": jaxgd.sgd(0.01, 0.9), "seed": 3} | BATCHES
    with pytest.raises(ValueError, match=f"differs in its .*{cause}"):
        minimize(**arguments | changes, steps=FINAL_STEPS, checkpoint=folder)


@pytest.mark.parametrize("name", BETWEEN_CHECKS)
def test_a_run_that_went_on_after_its_last_check_opens_at_its_last_step(name, tmp_path):
    loaded = jaxgd.load(STORED / f"between_{name}", like=X0)
    wanted = np.load(STORED / "between.npz")
    np.testing.assert_allclose(flat(loaded).ravel(), wanted[f"{name}/params"].ravel(), rtol=1e-5)
    np.testing.assert_array_equal(np.ravel(loaded.steps), wanted[f"{name}/steps"].ravel())
    if name == "pruned":
        resumed = BETWEEN_CHECKS[name](checkpoint=shutil.copytree(STORED / "between_pruned", tmp_path / "copy"))
        np.testing.assert_allclose(flat(resumed), wanted["pruned/params"], rtol=1e-5)


RELEASED = dict(np.load(STORED.with_name("format_2") / "scored.npz"))


def assert_as_released(result, key, **tolerance):
    fields = {name: getattr(result, name) for name in ("steps", "status", "value", "score")} | {"params": flat(result)}
    for name, values in (fields | {f"history/{name}": column for name, column in result.history.items()}).items():
        np.testing.assert_allclose(values, RELEASED[f"{key}/{name}"], err_msg=name, **tolerance)


@pytest.mark.parametrize("name", SCORED)
@pytest.mark.slow
def test_a_run_with_a_score_opens_whole_and_goes_on_as_it_was_released(name, tmp_path):
    folder = shutil.copytree(STORED.with_name("format_2") / f"scored_{name}", tmp_path / "copy")
    assert_as_released(jaxgd.load(folder), f"{name}/stored", rtol=0)
    for _ in range(2):  # from the stored folder, and from the save that replaced it
        assert_as_released(SCORED[name](steps=SCORED_STEPS, checkpoint=folder), f"{name}/final", rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["score", "folds"])
@pytest.mark.slow
def test_it_goes_on_alike_once_report_on_has_been_added(name, tmp_path):
    folder = shutil.copytree(STORED.with_name("format_2") / f"scored_{name}", tmp_path / "copy")
    result = SCORED[name](steps=SCORED_STEPS, checkpoint=folder, report_on=BATCHES["data"])
    assert_as_released(result, f"{name}/final", rtol=1e-4, atol=1e-5)
    if name == "score":
        stored = jaxgd.load(STORED.with_name("format_2") / "scored_score")
        kept = np.isin(stored.batch_steps, result.batch_steps[:-1]) & ~np.isnan(stored.batch_values)
        early = np.array(stored.batch_steps)[kept] < 192  # the last of them has since been averaged with new steps
        np.testing.assert_array_equal(result.batch_values[: early.sum()], stored.batch_values[kept][early])


def test_a_sweep_of_format_2_gets_its_axes_back_in_order():
    loaded = jaxgd.load(STORED.with_name("format_2") / "mid_sweep")
    assert list(loaded.grid) == list(loaded.settings[0]) == ["learning_rate", "momentum", "l2"]


@pytest.mark.parametrize("name", KEPT)
@pytest.mark.slow
def test_format_3_opens_whole_and_goes_on_to_the_same_iterates(name, tmp_path, first_steps):
    home = STORED.with_name("format_3")
    expected, folder = np.load(home / "expected.npz"), shutil.copytree(home / name, tmp_path / "copy")
    for field, values in figures(jaxgd.load(folder)).items():
        np.testing.assert_array_equal(values, expected[f"{name}/stored/{field}"], field)
    first_steps.clear()
    for field, values in figures(KEPT[name](steps=SCORED_STEPS, checkpoint=folder)).items():
        np.testing.assert_allclose(values, expected[f"{name}/final/{field}"], 1e-4, 1e-5, err_msg=field)
    assert name in ("path", "continued") or min(first_steps) >= 184  # those two also start other runs


def test_a_run_of_an_older_default_method_starts_again_from_its_parameters(tmp_path):
    folder = shutil.copytree(STORED.with_name("format_2") / "simplex", tmp_path / "copy")
    options = {"data": BATCHES["data"], "prox": jaxgd.prox.simplex()}
    from_result = minimize(loss, jaxgd.load(folder), steps=97, **options)
    resumed = minimize(loss, X0, steps=100, checkpoint=folder, **options)
    for result in (from_result, resumed):
        assert result.steps == 100
        np.testing.assert_allclose(flat(result), flat(minimize(loss, X0, **options)), atol=1e-4)


def test_a_stored_run_of_a_named_optimizer_is_not_taken_for_the_default_methods(tmp_path):
    minimize(loss, X0, optax.adam(0.1), data=BATCHES["data"], steps=3).save(tmp_path)
    with pytest.raises(ValueError, match="Result of another optimizer"):
        minimize(loss, jaxgd.load(tmp_path), data=BATCHES["data"])
