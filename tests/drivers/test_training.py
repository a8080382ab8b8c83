"""A model's state, metrics, early stopping, callbacks, and reports on many rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Status, gd, minimize, sweep
from jaxgd.drivers import schedule
from tests.drivers.common import DATA, W0, X, Y, assert_same, chunks_called, squares


def counting(w, batch, *, model_state):
    """Its state counts the steps, and sums the targets that it has seen."""
    state = {"steps": model_state["steps"] + 1, "total": model_state["total"] + batch[1].sum()}
    return squares(w, batch), (state, {"bias": jnp.mean(batch[0] @ w - batch[1])})


COUNTING = {"model_state": {"steps": 0, "total": 0.0}, "has_aux": True, "data": DATA}


@pytest.mark.parametrize(
    "optimizer", [optax.adamw(0.1, weight_decay=0.5), jaxgd.averaged(gd(jaxgd.backtracking())), None]
)
def test_the_state_moves_once_a_step_and_metrics_join_the_history(optimizer):
    def record(w, model_state):
        return {"seen": model_state["steps"]}

    options = {"batch_size": 50, "sampling": "epochs", "steps": 8, "record_every": 3, "record": record}
    result = minimize(counting, W0, optimizer, **COUNTING, **options)
    assert result.model_state["steps"] == 8
    assert result.model_state["total"] == pytest.approx(2 * Y.sum(), rel=1e-4)
    assert result.history["seen"].tolist() == [0, 3, 6, 8]
    assert result.history["bias"][-1] == pytest.approx(float(np.mean(X @ result.params - Y)), abs=1e-5)


def line(x, *, model_state):
    """With gd(1), both x and the state are the number of steps."""
    return -x, model_state + 1


def from_25(x, model_state):
    return jnp.abs(x - 24) + 0 * model_state


STOPPING = {"model_state": 0, "score": from_25, "patience": 3, "record_every": 5, "steps": 1000}


def test_patience_returns_the_best_row_and_the_last_state(tmp_path):
    run = functools.partial(minimize, line, optimizer=gd(1), **STOPPING)
    result = run(0.0)
    assert (result.status, result.steps, result.state.params) == (Status.STOPPED, 40, 40)
    assert (result.params, result.model_state, result.value, result.score) == (25, 25, -25, 1)
    assert result.history["score"].tolist() == [24, 19, 14, 9, 4, 1, 6, 11, 16]

    cut_short = run(0.0, steps=33, checkpoint=tmp_path)
    assert (cut_short.status, cut_short.params, cut_short.steps) == (Status.FINISHED, 25, 33)
    assert_same(run(0.0, checkpoint=tmp_path), result)
    assert_same(run(cut_short), result)
    assert_same(jaxgd.load(tmp_path), result)

    traced = jax.jit(run)(0.0)
    assert (traced.status, traced.steps, traced.params, traced.state.params) == (Status.STOPPED, 40, 25, 40)


def test_lanes_stop_each_at_its_own_row_and_may_win():
    runs = sweep(line, 0.0, gd, {"learning_rate": [1.0, 0.6, 0.001]}, **STOPPING)
    assert runs.status.ravel().tolist() == [Status.STOPPED, Status.STOPPED, Status.FINISHED]
    assert runs.steps.ravel().tolist() == [40, 55, 1000]
    best = runs.best()
    assert (best.hyperparams, best.model_state, best.run.steps) == ({"learning_rate": 0.6}, 40, 55)


def test_a_callback_gets_each_row_once_and_may_stop_the_run(tmp_path):
    rows = []
    options = STOPPING | {"patience": None, "callback": lambda row: rows.append(row) or row["step"] == 20}
    for steps in (10, 12, 1000, 1000):
        result = minimize(line, 0.0, gd(1), checkpoint=tmp_path, **options | {"steps": steps})
    assert [row["step"] for row in rows] == [0, 5, 10, 12, 15, 20]
    assert rows[1] == {"step": 5, "value": -5.0, "grad_norm": 1.0, "score": 19.0}
    assert (result.status, result.steps, result.params) == (Status.STOPPED, 20, 20)


def test_a_callback_in_a_sweep_knows_its_lane():
    rows = []

    def callback(row):
        rows.append((row["hyperparams"]["learning_rate"], row["seed"], row["step"]))
        return rows[-1] == (0.6, 7, 5)

    options = STOPPING | {"patience": None, "callback": callback, "steps": 12, "seeds": [7, 8]}
    runs = sweep(line, 0.0, gd, {"learning_rate": [1.0, 0.6]}, **options)
    assert runs.steps.tolist() == [[12, 12], [5, 12]]
    assert runs.status[1, 0] == Status.STOPPED
    assert [step for *lane, step in rows if lane == [1.0, 8]] == [0, 5, 10, 12]
    assert len(rows) == len(set(rows)) == 14


def test_a_callback_that_raises_keeps_the_result():
    with pytest.raises(ZeroDivisionError) as caught:
        minimize(line, 0.0, gd(1), **STOPPING | {"patience": None, "callback": lambda row: 1 / (10 - row["step"])})
    assert (caught.value.result.params, caught.value.result.status) == (10, Status.OUT_OF_STEPS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score": None}, "patience needs a score"),
        ({"record_every": None}, "patience needs record_every"),
        ({"patience": None, "callback": print, "record_every": None}, "callback needs record_every"),
        ({"objective": lambda x, *, model_state: x}, r"must return \(value, model_state\)"),
        ({"objective": lambda x, *, model_state: (x, {"n": model_state})}, "model_state must be like the one"),
        ({"objective": lambda x, *, model_state: (x, model_state / 2)}, "start it as 0.0"),
        ({"objective": lambda x, *, model_state: (x, (model_state, {"score": x})), "has_aux": True}, "keys other than"),
        ({"has_aux": True}, r"must return \(value, \(model_state, metrics\)\)"),
        ({"objective": lambda x: x}, "must name model_state"),
        ({"model_state": None}, "objective names model_state"),
        ({"objective": lambda x, *, model_state: (x, (model_state, {"value": x})), "has_aux": True}, "keys other than"),
        ({"report_on": DATA}, "report_on is for a run on minibatches"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"objective": line, "x0": 0.0, "optimizer": gd(1)} | STOPPING | changes)


def test_a_report_in_pieces_weighs_them_by_their_rows(monkeypatch):
    options = COUNTING | {"data": (X[:199], Y[:199]), "batch_size": 4, "steps": 10}
    at_once = minimize(counting, W0, gd(0.1), **options)
    monkeypatch.setattr(schedule, "REPORT_BYTES", 1000)
    monkeypatch.setattr(schedule, "PIECE_BYTES", 1000)
    with chunks_called() as chunks:
        in_pieces = minimize(counting, W0, gd(0.1), **options)
    assert "f32[199]{0} fusion" not in chunks[0][0].as_text()
    for name, column in at_once.history.items():
        np.testing.assert_allclose(in_pieces.history[name], column, rtol=1e-5, atol=1e-6)


def test_reports_never_hold_every_rows_activations():
    def wide(w, batch):
        return jnp.mean(jnp.tanh(batch[:, None] * w) @ jnp.ones((w.size, 2)))

    with chunks_called() as chunks:
        minimize(wide, np.ones(2048), gd(0.1), data=np.ones(70_000), batch_size=2, steps=0)
    assert max(program.memory_analysis().temp_size_in_bytes for program, _ in chunks) < 70_000 * 2048 * 4 / 4


def test_report_on_other_rows():
    result = minimize(squares, W0, gd(0.1), data=DATA, batch_size=8, steps=20, report_on=(X[:9], Y[:9]))
    assert result.value == pytest.approx(float(squares(result.params, (X[:9], Y[:9]))), rel=1e-5)


def test_a_short_run_on_minibatches_plots_a_curve():
    many = np.tile(X, (50, 1)), np.tile(Y, 50)
    result = minimize(squares, W0, gd(0.01), data=many, batch_size=64, steps=400)
    curve, dots = result.plot().lines
    assert dots.get_xdata().tolist() == [0, 400]
    assert len(curve.get_xdata()) > 25
    assert np.mean(curve.get_ydata()[-3:]) == pytest.approx(float(result.value), rel=0.4)
    assert np.mean(curve.get_ydata()[:2]) == pytest.approx(result.history["value"][0], rel=0.4)


def test_no_lanes_row_is_lost_to_an_exception(tmp_path):
    def callback(row):
        rows.append((row["hyperparams"]["learning_rate"], row["step"]))
        if rows[-1] == (1.0, 5):
            raise OSError

    rows, options = [], STOPPING | {"patience": None, "callback": callback, "steps": 10, "checkpoint": tmp_path}
    with pytest.raises(OSError):
        sweep(line, 0.0, gd, {"learning_rate": [1.0, 0.6]}, **options)
    sweep(line, 0.0, gd, {"learning_rate": [1.0, 0.6]}, **options)
    assert sorted(rows) == [(rate, step) for rate in (0.6, 1.0) for step in (0, 5, 10)]
    with pytest.raises(ValueError, match="update of model_state"):
        sweep(lambda x, *, model_state: (-x, model_state + 2), 0.0, gd, {"learning_rate": [1.0, 0.6]}, **options)


def test_the_score_of_a_minimiser_has_its_derivative():
    slope = jax.grad(lambda a: minimize(lambda x: (x - a) ** 2, 0.0, gd(0.5), tol=1e-4, score=jnp.square).score)
    assert slope(3.0) == pytest.approx(6)


@pytest.mark.parametrize("rows", [20_000, 19_997])
def test_a_report_in_pieces_is_fair_to_a_sorted_table(rows, monkeypatch):
    def per_token(w, batch):
        tokens, mask = batch
        return jnp.sum(mask * (tokens - w) ** 2) / mask.sum()

    lengths = np.sort(np.random.default_rng(0).integers(1, 33, rows))
    mask = np.arange(32) < lengths[:, None]
    tokens = np.broadcast_to(8 / lengths[:, None], mask.shape)
    monkeypatch.setattr(schedule, "REPORT_BYTES", 2**20)
    monkeypatch.setattr(schedule, "PIECE_BYTES", 2**19)
    result = minimize(per_token, 0.0, gd(0.1), data=(tokens, mask), batch_size=8, steps=0)
    assert result.value == pytest.approx(np.mean(tokens[mask] ** 2), rel=0.01)


@pytest.mark.parametrize(("data", "report_on"), [(DATA, X), (X, DATA), (DATA, (Y, X))])
def test_report_on_must_be_laid_out_as_data_is(data, report_on):
    with pytest.raises(ValueError, match="report_on must be laid out as data is"):
        minimize(
            lambda w, batch: w * batch[0].sum(), 0.0, gd(0.1), data=data, batch_size=8, steps=1, report_on=report_on
        )
