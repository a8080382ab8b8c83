"""Inputs, statuses and recording of one run."""

import pickle
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxgd
from jaxgd import Status, gd, minimize, prox
from tests.drivers.common import DATA, SOLUTION, W0, X, Y, assert_same, bowl, compiles_nothing, keep, squares
from tests.reference import case


def test_history_rows_are_eval_params(x64):
    given, expected = case("nag_tk")
    H, c = np.array(given["H"]), np.array(given["c"])
    result = minimize(
        lambda x: x @ H @ x / 2 - c @ x, given["x0"], jaxgd.nag(0.04), steps=50, record=keep, record_every=1
    )
    x = result.history["x"]
    np.testing.assert_allclose(x[[1, 2, 3, 4, 5, 50]], list(expected["x"].values()), rtol=1e-9)
    np.testing.assert_allclose(result.history["grad_norm"], np.linalg.norm(x @ H - c, axis=1), rtol=1e-9)
    np.testing.assert_array_equal(result.params, x[-1])
    assert (result.status, result.steps, result.gap) == (Status.FINISHED, 50, np.inf)


@pytest.mark.parametrize("x0", [100, 100.0, np.int64(100), jnp.array(100), [100], np.array([100])], ids=repr)
def test_integers_and_lists_become_floats(x0):
    np.testing.assert_allclose(minimize(bowl, x0, gd(0.001), args=(0.0,), steps=1).params, 99.8)


def test_complex_gradient_is_conjugated_once():
    assert minimize(lambda z: jnp.abs(z) ** 2, 1 + 1j, gd(0.25), steps=1).params == pytest.approx(0.5 + 0.5j)
    assert minimize(lambda z: jnp.abs(z - 2j) ** 2, 1 + 1j).params == pytest.approx(2j, abs=1e-5)


def test_bfloat16_has_a_float32_copy():
    def identity(x):
        chex.assert_type(x, jnp.bfloat16)
        return x

    result = minimize(identity, jnp.bfloat16(1), gd(1e-3), steps=100)
    assert result.params.dtype == jnp.bfloat16
    assert float(result.params) == pytest.approx(0.9, abs=4e-3)


def test_float32_stays_float32_with_x64_on(x64):
    result = minimize(squares, W0, data=(X.astype(float), Y))
    assert result.params.dtype == np.float32
    np.testing.assert_allclose(result.params, SOLUTION, atol=1e-4)


def test_data_as_users_hold_it():
    clean = minimize(squares, W0, gd(0.1), data=DATA, steps=5)
    for data in (
        (X.tolist(), Y.tolist()),
        (pd.DataFrame(X, dtype="Float64"), pd.Series(Y)),
        (X.astype(float), Y.astype(float)),
    ):
        assert_same(minimize(squares, W0, gd(0.1), data=data, steps=5), clean)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_any_optax_optimizer(optimizer):
    result = minimize(squares, W0, optimizer, data=DATA, tol=1e-4)
    assert result.status is Status.CONVERGED
    assert result.grad_norm <= 1e-4
    np.testing.assert_allclose(result.params, SOLUTION, atol=1e-3)


def test_tiny_step_is_not_convergence():
    for options in ({}, {"prox": prox.box(0, 5)}):
        with pytest.warns(jaxgd.ConvergenceWarning):
            result = minimize(bowl, 2.0, gd(1e-9), tol=1e-4, **options)
        assert result.status is not Status.CONVERGED
        assert result.grad_norm == pytest.approx(2)
    with pytest.warns(jaxgd.ConvergenceWarning):  # at the minimiser of the smooth part alone
        assert minimize(bowl, 1.0, gd(1e-9), prox=prox.l1(1.0), tol=1e-4).grad_norm == pytest.approx(1, 0.01)


@pytest.mark.parametrize("optimizer", [None, gd(0.1)])
def test_converges_on_a_bound(optimizer):
    result = minimize(bowl, 0.0, optimizer, args=(2.0,), prox=prox.box(0, 1), tol=1e-9)
    assert (result.status, result.params, result.grad_norm) == (Status.CONVERGED, 1, 0)


def test_a_far_constraint_is_no_divergence():
    result = minimize(bowl, 1.0, gd(0.1), prox=prox.box(500, 600), steps=20)
    assert (result.status, result.params, result.history["value"][0]) == (Status.FINISHED, 500, 0)


def test_unreachable_tol_stalls_soon():
    with pytest.warns(jaxgd.ConvergenceWarning, match="x64"):
        result = minimize(squares, W0, data=DATA, tol=1e-12)
    assert result.status is Status.STALLED
    assert result.steps < 1000
    np.testing.assert_allclose(result.params, SOLUTION, atol=1e-5)


def test_noise_ball_and_warm_up_are_not_stalls():
    with pytest.warns(jaxgd.ConvergenceWarning, match="out of steps"):
        result = minimize(squares, W0, gd(0.05), data=DATA, batch_size=50, tol=1e-6, steps=20_000)
    assert (result.status, result.steps) == (Status.OUT_OF_STEPS, 20_000)
    assert minimize(bowl, 2.0, gd(lambda t: 0.1 * (t >= 1000)), tol=1e-4).status is Status.CONVERGED


def test_finite_divergence():
    with pytest.raises(jaxgd.DivergedError, match="learning_rate") as caught:
        minimize(squares, W0, gd(1e-3), data=(1e3 + X, Y), steps=3)
    result = pickle.loads(pickle.dumps(caught.value)).result
    assert (result.status, result.value) == (Status.DIVERGED, np.inf)
    assert np.isfinite(result.history["value"]).all()


def test_divergence_holds_the_last_finite_check():
    result = minimize(bowl, 2.0, gd(2.0), steps=10**8, throw=False)
    assert (result.status, result.value, result.steps) == (Status.DIVERGED, np.inf, 32)
    assert result.params == pytest.approx(3.0**32, 1e-4)
    assert result.history["step"][-1] == 32


def test_overshoot_is_no_divergence(x64):
    e = np.array([1.0, 1e6])
    tuned = jaxgd.heavy_ball(4 / 1001**2, (999 / 1001) ** 2)
    result = minimize(lambda x: e @ x**2 / 2, [1, 1], tuned, tol=1e-6)
    assert result.status is Status.CONVERGED
    assert result.history["value"].max() > 1e4 * result.history["value"][0]


@pytest.mark.parametrize("f", [jnp.linalg.norm, lambda x: jnp.log(x).sum()])
def test_bad_start(f):
    with pytest.raises(ValueError, match=r"not finite at x0.*norm.*log of 0"):
        minimize(f, np.zeros(2), gd(0.1), steps=5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": lambda w, batch: batch[0] @ w}, r"objective must return one real.*\[200\]"),
        ({"objective": lambda w, batch: (w.sum(), w)}, "objective must return one real"),
        ({"objective": 3}, "objective must be a function"),
        ({"data": (X, Y[1:])}, r"same number of rows.*199"),
        ({"data": (X[:0], Y[:0])}, "at least one"),
        ({"data": (X, Y.astype(str))}, "data must hold numbers"),
        ({"batch_size": 0}, "batch_size must be a whole number from 1"),
        ({"batch_size": 8, "data": None}, "batch_size needs data"),
        ({"batch_size": {5: 8}}, "from step 0"),
        ({"sampling": "epoch"}, "sampling must be"),
        ({"steps": -1}, "steps must be a whole number from 0"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"tol": -1.0}, "tol must be"),
        ({"record_every": 0}, "record_every must be"),
        ({"record": lambda w: w}, "record must return a dict"),
        ({"record": lambda w: {"value": w}}, "record must return a dict"),
        ({"seed": jax.random.key(0)}, "seed must be an integer"),
        ({"args": 0.5}, "args must be a tuple"),
        ({"x0": {}}, "x0 must hold at least one"),
        ({"x0": np.zeros(0)}, "x0 must hold at least one"),
        ({"x0": None}, "x0 is required"),
        ({"optimizer": gd}, "optimizer must be an optax transformation"),
        ({"optimizer": jaxgd.mirror_descent(0.1)}, "x0 must be positive"),
        ({"optimizer": optax.adam(0.1), "prox": prox.nonnegative()}, "constraint"),
        ({"optimizer": jaxgd.sgd(0.1, 0.9), "prox": lambda x, step: x}, "cannot apply a prox"),
        ({"optimizer": gd(0.1, prox=prox.l1(1)), "prox": prox.l1(2)}, "only one prox"),
        ({"optimizer": optax.chain(gd(0.1, prox=prox.l1(1)))}, "pass the same one as prox="),
        ({"optimizer": optax.chain(gd(0.1, prox=prox.l1(1))), "prox": prox.l1(2)}, "only one prox"),
        ({"optimizer": optax.chain(jaxgd.mirror_descent(0.1)), "x0": W0 + 1}, r"prox\.simplex"),
        ({"data": (X, np.full(200, 5 * 10**9))}, "too large for int32"),
        ({"tol": [0.1, 0.2]}, "tol must be one number"),
        ({"data": lambda key: DATA, "tol": 1e-3}, "needs steps and no tol"),
        ({"data": iter([DATA]), "steps": None}, "needs steps"),
        ({"data": iter([])}, "no batches"),
    ],
)
def test_refusals(changes, message):
    arguments = {"objective": squares, "x0": W0, "optimizer": gd(0.1), "data": DATA, "steps": 5} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        minimize(**arguments)


def test_zero_steps_returns_the_start():
    result = minimize(bowl, 3.0, gd(0.1), steps=0)
    assert (result.params, result.value, result.status, result.history["step"].tolist()) == (3, 4, Status.FINISHED, [0])


def test_recording_too_much_is_refused_at_once():
    with compiles_nothing(), pytest.raises(ValueError, match=r"372\.\d GiB.*record_every"):
        minimize(bowl, np.zeros(10**6), gd(0.1), steps=10**5, record=keep, record_every=1)


def test_default_history_is_bounded():
    for steps in (10**4, 10**7 + 1):
        rows = minimize(bowl, 2.0, gd(1e-3), steps=steps).history["step"]
        assert 64 < len(rows) <= 129
        np.testing.assert_array_equal(rows, [*range(0, steps, rows[1]), steps])


def test_recording_changes_no_iterate():
    options = {"data": DATA, "batch_size": 8, "steps": 1000}
    plain, dense = (minimize(squares, W0, gd(0.05), record_every=every, **options) for every in (None, 7))
    assert_same(plain.params, dense.params)
    assert dense.history["step"].tolist() == [*range(0, 1000, 7), 1000]
    plain, dense = (minimize(bowl, 2.0, gd(0.1), tol=1e-3, record_every=every) for every in (None, 1))
    assert (plain.steps, plain.params, len(dense.history["step"])) == (dense.steps, dense.params, plain.steps + 1)


def test_a_result_goes_on():
    def run(x0, steps):
        optimizer = jaxgd.nag(jaxgd.schedules.inverse_sqrt(0.05), 0.9)
        return minimize(squares, x0, optimizer, data=DATA, batch_size=64, sampling="epochs", steps=steps, seed=3)

    part = run(W0, 333)
    assert_same(run(part, 9667), run(W0, 10_000))
    with pytest.raises(ValueError, match="another optimizer"):
        minimize(squares, part, optax.adam(0.1), data=DATA, steps=1)


def test_new_numbers_compile_nothing():
    def f(w, batch, l2):
        return squares(w, batch) + l2 * w @ w

    def run(rate, l1, l2, seed, steps):
        optimizer = jaxgd.nag(rate, 0.5, prox=prox.l1(l1))
        return minimize(f, W0 + seed, optimizer, args=(l2,), data=(X, Y + seed), batch_size=8, seed=seed, steps=steps)

    first, rate = run(0.1, 0.1, 0.1, 0, 10), jnp.float32(0.2)
    with compiles_nothing():
        second = run(rate, 1, np.float64(0.2), 1, 5000)
    assert second.value != first.value


def test_rules_with_like_fields_do_not_share_a_program():
    ends = [minimize(bowl, 2.0, rule(0.05, 0.9), steps=2).params for rule in (jaxgd.heavy_ball, jaxgd.nag)]
    assert ends == pytest.approx([1.72, 1.729])


def test_progress_and_summary(capsys):
    result = minimize(bowl, 2.0, gd(0.1), steps=100)
    assert capsys.readouterr() == ("", "")
    assert repr(result).startswith("Result(FINISHED after 100 steps, value=")
    minimize(bowl, 2.0, gd(0.1), steps=100, progress=True)
    assert "100/100" in capsys.readouterr().err


def test_inside_jit_and_vmap():
    def run(rate, seed):
        return minimize(
            squares, W0, gd(rate), data=DATA, batch_size=8, steps=50, record_every=20, seed=seed, throw=False
        )

    lanes = jax.jit(jax.vmap(run))(jnp.array([0.05, 100.0]), jnp.array([4, 5]))
    alone = run(0.05, 4)
    chex.assert_trees_all_close(
        jax.tree.map(lambda x: x[0], (lanes.params, lanes.history)), (alone.params, alone.history), rtol=1e-4
    )
    assert lanes.status.tolist() == [Status.FINISHED, Status.DIVERGED]
    assert lanes.history["step"].tolist() == [[0, 20, 40, 50], [0, -1, -1, -1]]
    assert np.isnan(lanes.history["value"][1, 1:]).all()


def test_lanes_to_tol_stop_each_at_its_own_step():
    rates = [0.01, 0.3]
    lanes = jax.vmap(lambda rate: minimize(bowl, 2.0, gd(rate), tol=1e-3))(jnp.array(rates))
    assert lanes.steps.tolist() == [minimize(bowl, 2.0, gd(rate), tol=1e-3).steps for rate in rates]
    assert (lanes.status == Status.CONVERGED).all()


@pytest.mark.parametrize("options", [{"checkpoint": "folder", "data": DATA}, {"data": iter([DATA])}])
def test_host_features_are_refused_under_a_trace(options):
    with pytest.raises(ValueError, match="eager call"):
        jax.jit(lambda w: minimize(squares, w, gd(0.1), steps=1, **options))(W0)


def test_integers_in_args_behave_as_in_python():
    def arithmetic(x, k):
        return (x - 10**-k - (50_000 * k) ** 2 / 1e10) ** 2

    def shaped(x, k):
        return (x - jnp.ones(k).sum()) ** 2

    for k in (1, 2):
        assert minimize(arithmetic, 0.0, gd(0.5), args=(k,), steps=1).params == pytest.approx(10**-k + k**2 / 4)
        assert minimize(shaped, 0.0, gd(0.5), args=(k,), steps=1).params == k


def test_first_call_may_be_under_a_trace():
    code = "import jax, jaxgd; run = lambda a: jaxgd.minimize(lambda x: (x - a) ** 2, 0.0, jaxgd.gd(0.5), steps=1)\n"
    code += "print(jax.grad(lambda a: run(a).params)(1.0), run(1.0).status.name)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1.0", "FINISHED"]


def test_a_long_step_under_a_constraint_is_not_convergence():
    result = minimize(lambda x: (1e5 * x - 0.5) ** 2, 0.0, prox=prox.box(0, 1e-5), tol=1e-1)
    assert result.params == pytest.approx(5e-6, 1e-3)
    center = np.array([1e9, 1])
    result = minimize(bowl, [1e9, 0], gd(0.1), args=(center,), prox=prox.box(0, [np.inf, 1]), tol=1e-3)
    np.testing.assert_allclose(result.params, center, rtol=1e-3)


def test_a_flat_objective_with_a_tiny_step_misses_the_default_tol():
    with pytest.warns(jaxgd.ConvergenceWarning):
        assert minimize(lambda x: 1e-6 * (x - 100) ** 2, 2.0, gd(1e-4)).status is Status.STALLED


def test_steady_motion_under_a_large_offset_is_no_stall():
    result = minimize(lambda x: 1e4 + 1e-2 * (x - 1) ** 2, 2.0, gd(1e-3), tol=1e-3, steps=10**6)
    assert result.status is Status.CONVERGED


def test_a_result_goes_on_with_other_args_and_keeps_its_rows():
    def f(x, a):
        return (x - a) ** 2 + a * a

    first = minimize(f, 0.0, gd(0.25), args=(0.5,), steps=10, record_every=1)
    second = minimize(f, first, gd(0.25), args=(50.0,), steps=30)
    assert (second.status, second.params) == (Status.FINISHED, pytest.approx(50))
    assert second.history["step"].tolist() == [*range(11), 16, 32, 40]


def test_multi_steps_and_strict_settings():
    assert minimize(bowl, 0.0, optax.MultiSteps(jaxgd.nag(0.5, 0.5), 2), steps=2).params == 1
    with jax.numpy_rank_promotion("raise"), jax.debug_nans(True):
        assert minimize(squares, W0, gd(0.1), data=DATA, batch_size=3, steps=5).status is Status.FINISHED


@pytest.mark.parametrize("shrink", [0.1, 0.5, 0.8])
def test_evaluations_count_the_trials_of_a_search_in_a_chain(shrink):
    def loss(x):
        jax.debug.callback(lambda: calls.append(1))
        return 50 * x**2

    calls = []
    search = gd(jaxgd.backtracking(shrink=shrink))
    result = minimize(loss, 1.0, optax.chain(optax.identity(), search), steps=3)
    jax.effects_barrier()
    assert result.status == Status.FINISHED
    assert result.evaluations == len(calls) - len(result.history["step"])
