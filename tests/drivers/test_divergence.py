"""A run that diverges returns, and saves, its last finite state."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import DivergedError, Status, minimize, sweep
from jaxgd.drivers.host import runner
from tests.drivers.common import W0, X, Y, assert_same, squares

MANY = np.tile(X, (500, 1)), np.tile(Y, 500)  # so many rows that a run has no report between its ends
SOURCES = {
    "minibatches": {"data": MANY, "batch_size": 8},
    "with a score": {"data": MANY, "batch_size": 8, "score": lambda w: squares(w, MANY)},
    "all the rows": {"data": (X, Y)},
    "samples": {"data": lambda key: (jax.random.permutation(key, X)[:8], jax.random.permutation(key, Y)[:8])},
}


def poisoned_at(bad_step, learning_rate=0.01):
    return optax.adam(lambda t: jnp.where(t == bad_step, jnp.nan, learning_rate))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("bad_step", [50, 900, 9900])
def test_it_ends_as_the_run_that_stopped_just_before(source, bad_step):
    result = minimize(squares, W0, poisoned_at(bad_step), steps=10_000, throw=False, **SOURCES[source])
    assert (result.status, result.value) == (Status.DIVERGED, np.inf)
    assert max(bad_step * 2 / 3, bad_step - 1024) <= result.steps <= bad_step
    healthy = minimize(squares, W0, poisoned_at(bad_step), steps=result.steps, **SOURCES[source])
    assert_same((result.params, result.state), (healthy.params, healthy.state))


def test_a_parameter_in_large_units_is_no_blow_up():
    x0 = {"w": W0, "modulus": 2e11}
    options = SOURCES["minibatches"] | {"steps": 2000, "throw": False}
    assert minimize(lambda p, batch: squares(p["w"], batch), x0, poisoned_at(900), **options).steps == 768


def test_a_state_that_spoils_before_the_parameters_is_not_kept():
    def objective(w, batch, *, model_state):
        count = model_state["count"] + 1
        return squares(w, batch), {"count": count, "mean": jnp.where(count > 500, jnp.nan, 0.0)}

    options = SOURCES["minibatches"] | {"steps": 2000, "throw": False, "model_state": {"count": 0, "mean": 0.0}}
    result = minimize(objective, W0, poisoned_at(900), **options)
    assert (result.steps, result.model_state) == (384, {"count": 384, "mean": 0})


def test_a_result_with_nan_in_its_state_is_refused():
    traced = jax.jit(lambda: minimize(squares, W0, poisoned_at(50), steps=100, **SOURCES["all the rows"]))()
    with pytest.raises(ValueError, match="NaN in its state: start from its params"):
        minimize(squares, traced, poisoned_at(-1), steps=5, **SOURCES["all the rows"])


def test_saves_that_are_far_above_the_start_spare_the_last_good_one(tmp_path):
    spike = jaxgd.gd(lambda t: jnp.where(t == 25, 1e6, 0.001))
    minimize(squares, W0, spike, data=(X, Y), steps=60, throw=False, checkpoint=jaxgd.Checkpoint(tmp_path, 10))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_20", "step_50", "step_60"]


def test_the_answer_does_not_depend_on_the_chunks(monkeypatch):
    def call():
        return minimize(squares, W0, poisoned_at(700), steps=2000, throw=False, **SOURCES["minibatches"])

    whole = call()
    monkeypatch.setattr(runner.Runner, "_next_stop", lambda self, until, _: min(self.t + 37, until))
    assert_same(call(), whole)


def test_the_good_saves_stay_and_a_run_goes_on_from_them(tmp_path):
    def call(x0, optimizer, **options):
        return minimize(squares, x0, optimizer, **SOURCES["minibatches"], **options)

    policy = jaxgd.Checkpoint(tmp_path / "first", every=4000, keep=1)
    for _ in range(2):
        with pytest.raises(DivergedError, match="diverged at step 9901") as caught:
            call(W0, poisoned_at(9900), steps=10_000, checkpoint=policy)
    loaded = jaxgd.load(policy)
    assert_same(loaded, caught.value.result)
    assert jaxgd.load(policy, step=8000).status == Status.OUT_OF_STEPS

    cured = poisoned_at(-1)
    finished = call(loaded, cured, steps=10_000 - loaded.steps, checkpoint=tmp_path / "second")
    assert finished.status == Status.FINISHED
    assert_same(finished.params, call(W0, cured, steps=10_000).params)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("rate", [2.2, 3.0, 30.0])
@pytest.mark.slow
def test_a_run_that_blew_up_by_degrees_can_go_on_at_a_lower_rate(source, rate):
    result = minimize(squares, W0, jaxgd.gd(rate), steps=5000, throw=False, **SOURCES[source])
    assert result.status == Status.DIVERGED
    assert result.steps > 0 or rate == 30  # which blows up within the first few steps
    assert minimize(squares, result, jaxgd.gd(0.05), steps=3000, **SOURCES[source]).value < 0.1


def test_each_lane_has_its_own_last_finite_state(tmp_path):
    grid = {"bad_step": [100.0, 700.0, 1e9]}
    options = SOURCES["minibatches"] | {"steps": 1000}
    sweep(squares, W0, poisoned_at, grid, **options | {"steps": 690}, checkpoint=tmp_path)
    runs = sweep(squares, W0, poisoned_at, grid, **options, checkpoint=tmp_path)
    assert_same(runs, sweep(squares, W0, poisoned_at, grid, **options))
    for i, bad_step in enumerate(grid["bad_step"]):
        alone = minimize(squares, W0, poisoned_at(bad_step), throw=False, **options)
        lane = jaxgd.load(tmp_path)[i, 0]
        assert (lane.status, lane.steps) == (alone.status, alone.steps)
        np.testing.assert_allclose(lane.state.opt_state[0].nu, alone.state.opt_state[0].nu, rtol=1e-3)
        assert minimize(squares, lane, poisoned_at(-1), **options).status == Status.FINISHED


def test_a_bad_batch_from_an_iterator_is_named_and_the_callback_gets_only_real_rows():
    rows = []
    batches = ((X[:8], Y[:8] * (np.nan if i == 300 else 1)) for i in range(1000))
    options = {"score": jnp.sum, "record_every": 200, "callback": rows.append}
    with pytest.raises(DivergedError, match="at step 300") as caught:
        minimize(squares, W0, optax.adam(0.01), data=batches, steps=1000, **options)
    assert 200 < caught.value.result.steps <= 300
    assert [row["step"] for row in rows] == [0, 200]


def test_a_start_that_is_not_finite_leaves_the_folder_free(tmp_path):
    with pytest.raises(DivergedError, match="not finite at x0"):
        minimize(jnp.log, -1.0, jaxgd.gd(0.1), steps=3, checkpoint=tmp_path)
    assert minimize(jnp.log, 9.0, jaxgd.gd(0.1), steps=3, checkpoint=tmp_path).steps == 3


@pytest.mark.parametrize("source", [*SOURCES, "an iterator", "rows that are asked for"])
def test_the_error_names_the_step(source):
    options = SOURCES | {
        "an iterator": {"data": itertools.repeat((X[:8], Y[:8]))},
        "rows that are asked for": SOURCES["minibatches"] | {"record_every": 500},
    }
    with pytest.raises(DivergedError, match="diverged at step 701"):
        minimize(squares, W0, poisoned_at(700), steps=2000, **options[source])


def test_a_long_run_on_all_its_rows_loses_at_most_a_block():
    result = minimize(squares, W0, poisoned_at(524_000), data=(X[:8], Y[:8]), steps=10**6, throw=False)
    assert 524_000 - 1024 <= result.steps <= 524_000


@pytest.mark.parametrize("source", ["minibatches", "all the rows"])
def test_a_moment_that_overflowed_is_not_kept(source, tmp_path):
    spike = optax.scale_by_schedule(lambda t: jnp.where(t == 300, 1e30, 1.0))  # its square is inf, and Adam's step 0
    optimizer = optax.chain(spike, poisoned_at(900))
    minimize(squares, W0, optimizer, steps=512, checkpoint=tmp_path, **SOURCES[source])  # a save that holds the inf
    result = minimize(squares, W0, optimizer, steps=2000, throw=False, checkpoint=tmp_path, **SOURCES[source])
    assert 200 < result.steps <= 300
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result.state))
    assert_same(jaxgd.load(tmp_path), result)


def test_a_state_that_starts_at_inf_is_not_spoilt():
    def objective(w, batch, *, model_state):
        return squares(w, batch), model_state

    options = SOURCES["minibatches"] | {"steps": 2000, "throw": False, "model_state": np.array([0, -np.inf])}
    assert minimize(objective, W0, poisoned_at(900), **options).steps == 768
