import functools
import os
import signal
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import lasso_path

import jaxgd
from jaxgd import Status, gd, minimize, sweep
from jaxgd.drivers.sweep import widths
from tests.drivers.common import DATA, SOLUTION, W0, X, Y, bowl, chunks_called, compiles_nothing, keep, squares

GRID = {"learning_rate": [1e-4, 0.01, 0.1, 50.0], "momentum": [0.0, 0.9]}
OPTIONS = {"data": DATA, "batch_size": 8, "steps": 600}


def init(key):
    return jax.random.normal(key, (4,))


@functools.cache
def runs():
    return sweep(squares, init, jaxgd.sgd, GRID, seeds=[3, 7, 9], **OPTIONS)


def test_a_lane_is_a_run_of_minimize():
    assert runs().params.shape == (4, 2, 3, 4)
    for i, j, k in np.ndindex(4, 2, 3):
        optimizer, seed = jaxgd.sgd(GRID["learning_rate"][i], GRID["momentum"][j]), runs().seeds[k]
        alone = minimize(squares, init(jax.random.key(seed)), optimizer, seed=seed, throw=False, **OPTIONS)
        assert (runs().status[i, j, k], runs().steps[i, j, k]) == (alone.status, alone.steps)
        np.testing.assert_allclose(runs().params[i, j, k], alone.params, atol=1e-4)
        np.testing.assert_allclose(
            runs().history["value"][i, j, k, : len(alone.history["step"])], alone.history["value"], 1e-3
        )


def test_diverged_lanes_are_a_status():
    assert (runs().status[3] == Status.DIVERGED).all()
    assert (runs().score[3] == np.inf).all()
    assert (runs().history["step"][3, ..., 1:] == -1).all()
    assert np.isnan(runs().history["value"][3, ..., 1:]).all()
    assert np.isfinite(runs().params).all()


def test_best_table_and_dataframe():
    best = runs().best()
    assert best.hyperparams == {"learning_rate": 0.01, "momentum": 0.0}
    assert best.score == pytest.approx(runs().value[1, 0].mean())
    np.testing.assert_array_equal(best.params, runs().params[1, 0, runs().value[1, 0].argmin()])
    lines = str(runs()).splitlines()
    assert lines[2].split()[:2] == ["0.01", "0"]
    assert lines[-1].endswith("DIVERGED")
    frame = runs().to_dataframe().set_index(["learning_rate", "momentum", "seed"])
    assert frame.loc[0.1, 0.9, 7].value == runs().value[2, 1, 1]


def test_new_steps_and_seeds_compile_nothing():
    runs()
    with compiles_nothing():
        again = sweep(squares, init, jaxgd.sgd, GRID | {"learning_rate": [1, 2, 3, 0.01]}, seeds=[1, 2, 3], **OPTIONS)
    np.testing.assert_allclose(again.params[3, :, 2], runs().params[1, :, 0], atol=1e-6)


def test_best_warns_on_an_edge_and_raises_if_all_diverge():
    with pytest.warns(UserWarning, match="learning_rate.*edge"):
        sweep(bowl, 2.0, gd, {"learning_rate": [0.001, 0.01, 0.1]}, steps=20).best()
    with pytest.raises(jaxgd.DivergedError, match="lower the step"):
        sweep(bowl, 2.0, gd, {"learning_rate": [5.0, 50, 500]}, steps=20).best()


def test_lanes_to_tol_keep_what_they_had_at_their_end():
    rates = [0.003, 0.3, 0.03]
    lanes = sweep(bowl, 2.0, gd, {"learning_rate": rates}, tol=1e-3)
    alone = [minimize(bowl, 2.0, gd(rate), tol=1e-3) for rate in rates]
    assert lanes.steps.ravel().tolist() == lanes.history["step"].max(-1).ravel().tolist() == [r.steps for r in alone]
    np.testing.assert_allclose(lanes.state.params.ravel(), [r.params for r in alone])


def test_what_cannot_be_mapped_is_looped():
    def factory(learning_rate, decay_steps, momentum):
        return optax.sgd(optax.cosine_decay_schedule(learning_rate, decay_steps), momentum)

    grid = {"decay_steps": [5, 50], "center": [1, 3], "momentum": [None], "learning_rate": [0.1, 0.2]}
    lanes = sweep(bowl, 0.0, factory, grid, steps=10, score=jnp.abs, record=keep)
    for i, j, k in np.ndindex(2, 2, 2):
        rates = optax.cosine_decay_schedule(grid["learning_rate"][k], grid["decay_steps"][i])(np.arange(10))
        assert lanes.params[i, j, 0, k, 0] == pytest.approx(
            grid["center"][j] * (1 - np.prod(1 - 2 * np.asarray(rates))), 1e-5
        )
    np.testing.assert_array_equal(lanes.score, lanes.history["x"][..., -1])


def test_states_of_different_structure():
    lanes = sweep(bowl, 2.0, jaxgd.sgd, {"learning_rate": [0.05], "momentum": [None, 0.9]}, steps=2)
    assert lanes.params.ravel() == pytest.approx([1.81, 1.72])
    assert lanes.state is None


@pytest.mark.slow
def test_regularisation_path_matches_scikit_learn():
    strengths = [1.5, 0.7, 0.3, 0.01]
    wanted = lasso_path(X.astype(float), Y.astype(float), alphas=strengths, tol=1e-10)[1].T

    def fista(strength):
        return jaxgd.nag(jaxgd.backtracking(), restart=True, prox=jaxgd.prox.l1(strength))

    for path in (
        sweep(squares, W0, fista, {"strength": strengths}, data=DATA),
        sweep(jaxgd.problems.least_squares(X, Y), grid={"l1": strengths}),
    ):
        assert (path.status == Status.CONVERGED).all()
        np.testing.assert_allclose(path.params[:, 0], wanted, atol=2e-3)
        np.testing.assert_array_equal(path.params[:, 0] == 0, wanted == 0)


def test_small_groups_give_the_same_lanes(monkeypatch):
    whole = runs()
    monkeypatch.setattr(widths, "shape_of", lambda *_: widths.Shape(2, 3, turn=1))  # neither divides its axis
    np.testing.assert_allclose(
        sweep(squares, init, jaxgd.sgd, GRID, seeds=[3, 7, 9], **OPTIONS).params, whole.params, atol=1e-4
    )


@pytest.mark.parametrize("backend", ["cpu", "a device that does not tell its memory"])
def test_groups_of_seeds_fit_memory(backend, monkeypatch):
    def wide(x):
        return jnp.sum(jnp.tanh(x[:, None] * x))

    class Planned(Exception):
        pass

    def plan(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: backend)
            patch.setattr(
                jax, "local_devices", lambda **_: [types.SimpleNamespace(platform=backend, memory_stats=dict)]
            )
            raise Planned(shape_of(*arguments))

    shape_of = widths.shape_of
    monkeypatch.setattr(widths, "shape_of", plan)
    with pytest.raises(Planned) as planned:
        sweep(wide, np.ones(5000), gd(0.1), seeds=1000, steps=1)
    assert 1 <= planned.value.args[0].seeds * 5000**2 * 4 <= widths.HOST_BYTES


def test_iterator_feeds_every_lane():
    lanes = sweep(
        lambda x, batch: -x * batch, 0.0, gd, {"learning_rate": [1, 2]}, data=iter(np.arange(300.0)), steps=999
    )
    assert lanes.params.ravel().tolist() == [sum(range(300)), 2 * sum(range(300))]
    assert (lanes.steps == 300).all()


def test_pruning_keeps_the_winner_and_stops_the_losers():
    def error(w):
        return jnp.sum((w - SOLUTION) ** 2)

    grid = {"learning_rate": [*np.geomspace(1e-4, 0.02, 13), 10, 20, 50]}
    full, pruned = (
        sweep(squares, W0, gd, grid, data=DATA, steps=400, seeds=2, score=error, prune=p) for p in (False, True)
    )
    assert pruned.best().hyperparams == full.best().hyperparams
    assert pruned.steps[:13, 0].tolist() == [50] * 5 + [100] * 4 + [200] * 2 + [400] * 2
    assert pruned.status[:, 0].tolist() == [Status.PRUNED] * 11 + [Status.FINISHED] * 2 + [Status.DIVERGED] * 3
    np.testing.assert_allclose(pruned.params[11:13], full.params[11:13], atol=1e-5)
    np.testing.assert_allclose(pruned.score[:13], jax.vmap(jax.vmap(error))(pruned.params[:13]), rtol=1e-4)
    np.testing.assert_array_equal(pruned.history["step"].max(-1), pruned.steps)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"learning_rat": [0.1]}}, r"learning_rat.*\['learning_rate', 'prox'\].*\['center'\]"),
        ({"grid": {"learning_rate": []}}, "at least one value"),
        ({"grid": {"learning_rate": 0.1}}, "must be a list"),
        ({"grid": {"learning_rate": [0.1, -0.1]}}, "learning_rate must be"),
        ({"grid": {"learning_rate": [0.1, -0.1]}, "optimizer": optax.adam}, "learning_rate must be"),
        ({"grid": {"center": [1.0]}}, r"must give values for the optimizer's \['learning_rate'\]"),
        ({"grid": [{"learning_rate": 0.1}, {"learning_rate": 0.2, "center": 1.0}]}, "same keys; setting 1"),
        ({"grid": [{"learning_rate": 0.1, "widht": 3}]}, "widht.*names nothing"),
        ({"grid": []}, "at least one setting"),
        ({"x0": lambda key, width: 0.0}, r"x0's \['width'\]"),
        ({"score": lambda x, held_out: x}, "score names 'held_out'"),
        ({"grid": dict.fromkeys(["learning_rate", "center", "prox"], range(1000))}, "1,000,000,000 lanes"),
        ({"seeds": 10**9}, "over the limit of 1,000,000"),
        ({"seeds": range(10**9)}, "over the limit"),
        ({"folds": 2, "data": iter([DATA])}, "folds needs rows.*iterator"),
        ({"folds": 3, "data": DATA, "objective": lambda x, batch, *, key: x}, "score that names held_out"),
        ({"folds": [0, 1], "data": DATA}, "each of the 200 rows"),
        ({"prune": True, "steps": None}, "prune needs steps"),
        ({"objective": lambda x: jnp.ones(2) * x}, "objective must return one real"),
        ({"score": lambda x: jnp.ones(2)}, "score must return one number"),
        ({"seeds": 0}, "seeds must be"),
        ({"seed": 1}, "no argument 'seed'"),
        ({"steps": 10**9, "record_every": 1}, "record_every"),
    ],
)
def test_refusals(changes, message):
    arguments = {"objective": bowl, "x0": 0.0, "optimizer": gd, "grid": {"learning_rate": [0.1]}, "steps": 5} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**arguments)


@pytest.mark.parametrize(
    "run",
    [
        lambda steps: minimize(squares, W0, gd(0.05), **OPTIONS | {"steps": steps}),
        lambda steps: sweep(squares, init, jaxgd.sgd, GRID, seeds=3, **OPTIONS | {"steps": steps}),
    ],
    ids=["minimize", "sweep"],
)
def test_ctrl_c_gives_the_partial_result(run, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    run(1)
    threading.Timer(0.4, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        run(2 * 10**9)
    partial = caught.value.result
    steps = int(np.max(partial.steps))
    assert 0 < steps < 2 * 10**9
    assert np.min(partial.status) == Status.OUT_OF_STEPS
    np.testing.assert_array_equal(partial.params, run(steps).params)


def test_integers_behave_as_in_python():
    def f(x, shape):
        return jnp.ones(shape).sum() * x

    lanes = sweep(f, 0.0, lambda k: gd(2**-k), {"k": [1, 3], "shape": [(2, 3)]}, steps=1)
    assert lanes.params.ravel().tolist() == [-3, -0.75]


def test_optimizer_with_a_key_in_its_state():
    def noisy(learning_rate):
        return optax.chain(optax.add_noise(0.01, 0.5, 0), gd(learning_rate))

    lanes = sweep(bowl, 2.0, noisy, {"learning_rate": [0.1, 0.2]}, steps=5)
    assert lanes.params[1, 0] == pytest.approx(float(minimize(bowl, 2.0, noisy(0.2), steps=5).params))


def test_lanes_that_cannot_fit_in_memory_are_refused_at_once():
    def init(key):
        calls.append(key)
        return np.zeros(10**6, np.float32)

    calls = []
    jax.random.key(np.uint32(0))
    with compiles_nothing(), pytest.raises(ValueError, match=r"GiB.*fewer seeds"):
        sweep(bowl, init, gd, {"learning_rate": [0.1, 0.2, 0.3]}, seeds=100_000, steps=1)
    assert len(calls) == 1


def test_only_small_models_are_mapped():
    def widths_for(size):
        with chunks_called() as chunks:
            sweep(bowl, np.zeros(size), optax.adam, {"learning_rate": np.linspace(0.1, 0.2, 16)}, steps=1)
        return {carry.status.size for _, (carry, *_) in chunks}

    assert min(widths_for(100)) >= 8
    assert widths_for(20_000) == {1} or jax.default_backend() != "cpu"
