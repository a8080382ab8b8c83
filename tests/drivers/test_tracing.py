"""A call minimises what the function computes at that moment, and its programs hold none of the user's data."""

import gc
import re
import types
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxgd
from jaxgd import gd, minimize, sweep
from tests.drivers.common import DATA, W0, X, Y, bowl, chunks_called, compiles_nothing, squares


def one_step(f, **options):
    """The minimiser of (x - c)^2."""
    return float(minimize(f, 0.0, gd(0.5), steps=1, **options).params)


class Model:
    center = 1.0

    def __call__(self, x):
        return (x - self.center) ** 2


class UsersProblem(jaxgd.Problem):
    x0 = 0.0

    def smooth(self, params, batch=None):
        return jnp.abs(params - Model.center) ** 2


def test_whatever_has_changed_is_seen(monkeypatch):
    model, single, double = Model(), np.ones(3, np.float32), np.ones(3)
    scope = types.SimpleNamespace(frame=None, device=None)
    objectives = [
        model,
        UsersProblem(),
        lambda x: jnp.mean((x - single) ** 2),
        lambda x: jnp.mean((x - double) ** 2),
        lambda x: jnp.mean((x - scope.frame["c"].to_numpy()) ** 2),
        lambda x: jax.jit(lambda x: jnp.mean((x - scope.device) ** 2))(x),
    ]
    for center in (1.0, 5.0):
        monkeypatch.setattr(Model, "center", center)
        single[:] = double[:] = center
        scope.frame, scope.device = pd.DataFrame({"c": [center] * 3}), jnp.full(3, center)
        assert [one_step(f) for f in objectives] == pytest.approx([center] * len(objectives))
        assert one_step(lambda x, m: m(x), args=(model,)) == center


@pytest.mark.parametrize("kind", ["jvp", "vjp", "vjp of a traced value"])
def test_a_derivative_rule_counts(kind):
    def objective(scale):
        def f(x, factor):
            if kind == "jvp":
                g = jax.custom_jvp(lambda x: x)
                g.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
            else:
                g = jax.custom_vjp(lambda x: x)
                g.defvjp(lambda x: (x, None), lambda _, ct: (scale * ct * (1.0 if kind == "vjp" else factor),))
            return g(x)

        return f

    assert [one_step(objective(scale), args=(1.0,)) for scale in (2.0, 6.0)] == [-1, -3]


def test_a_callback_and_a_setting_of_jax_count():
    def objective(center):
        def f(x):
            return (x - jax.pure_callback(lambda: np.float32(center), jnp.float32(0))) ** 2

        return f

    assert [one_step(objective(center)) for center in (1, 2)] == [1, 2]

    def random_center(x):
        return (x - jax.random.uniform(jax.random.key(0))) ** 2

    for generator in ("threefry2x32", "rbg"):
        with jax.default_prng_impl(generator):
            assert one_step(random_center) == jax.random.uniform(jax.random.key(0))


def test_fresh_functions_over_new_arrays_compile_nothing():
    def fit(seed):
        A, b = np.random.default_rng(seed).normal(size=(2, 2000))
        result = minimize(
            lambda w: jnp.mean(jax.nn.relu(A**2) * (w - b) ** 2),
            0.0,
            optax.chain(optax.clip(10.0), optax.sgd(lambda t: 0.3)),
            steps=50,
            record=lambda w: {"off": w - b[:5]},
        )
        return result.params, np.average(b, weights=A**2)

    fit(0)
    with compiles_nothing():
        found, wanted = fit(1)
    assert found == pytest.approx(wanted, rel=1e-4)


def test_one_array_in_two_places_and_then_two():
    def objective(a, b):
        return lambda x: jnp.mean((x - a) ** 2 + (x - b) ** 2) / 2

    ones = jnp.ones(3)
    assert [one_step(objective(ones, ones)), one_step(objective(ones, 3 * ones))] == pytest.approx([1, 2])


@pytest.mark.parametrize("held_by", ["closure", "jit", "callback", "rule"])
def test_no_data_outlives_its_function(held_by):
    def fit(big):
        rule = jax.custom_vjp(lambda x: x)
        rule.defvjp(lambda x: (x, None), lambda _, ct: (jnp.mean(ct * big),))
        objectives = {
            "closure": lambda x: jnp.mean((x - big) ** 2),
            "jit": jax.jit(lambda x: jnp.mean((x - big) ** 2)),
            "callback": lambda x: (x - jax.pure_callback(lambda: np.asarray(big)[0], jnp.float32(0))) ** 2,
            "rule": lambda x: (rule(x) - 1) ** 2,
        }
        assert one_step(objectives[held_by]) == pytest.approx(1)
        return weakref.ref(big)

    array = fit(jnp.ones(54_321))
    for _ in range(2):  # the function, and then the program that it owned
        gc.collect()
    assert array() is None
    assert not any(x.shape == (54_321,) for x in jax.live_arrays())


def test_a_jitted_objective_compiles_once_and_captured_arrays_are_arguments():
    big = jnp.ones((500, 400))
    jitted = jax.jit(lambda x: jnp.mean((x - big) ** 2))
    one_step(jitted)
    with compiles_nothing():
        one_step(jitted)
    with chunks_called() as chunks:
        one_step(lambda x: jnp.mean((x - big) ** 2))
    assert re.search(r"f32\[500,400\]\S* parameter", chunks[0][0].as_text())


def test_a_captured_ref_is_read_as_it_is_now():
    center = jax.new_ref(jnp.float32(1))
    assert one_step(lambda x: (x - center[...]) ** 2) == 1
    center[...] = 4.0
    assert one_step(lambda x: (x - center[...]) ** 2) == 4
    assert sweep(lambda x: (x - center[...]) ** 2, 0.0, gd, {"learning_rate": [0.5, 0.25]}, steps=1).params[1, 0] == 2


def test_integers_stay_integers():
    def f(x, n):
        assert isinstance(n, int)
        return (x - jax.random.uniform(jax.random.key(n))) ** 2

    wanted = [jax.random.uniform(jax.random.key(n)) for n in (3, 4)]
    assert one_step(f, args=(3,)) == wanted[0]
    assert sweep(f, 0.0, gd(0.5), {"n": [3, 4]}, steps=1).params.ravel().tolist() == wanted


def test_strict_promotion_holds_for_the_users_code_alone():
    options = {"data": DATA, "batch_size": 3, "steps": 5, "sampling": "epochs"}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert minimize(squares, W0, data=DATA, prox=jaxgd.prox.l1(0.1)).status is jaxgd.Status.CONVERGED
        runs = sweep(squares, W0, optax.adam, {"learning_rate": [0.1, 0.2]}, **options)
        slope = jax.grad(lambda c: minimize(bowl, 0.0, args=(c,)).params)(2.0)
        with pytest.raises(ValueError, match="rank"):
            minimize(lambda w: jnp.sum(jnp.asarray(X) * w), W0, gd(0.1), steps=1)
    assert np.isfinite(runs.value).all()
    assert slope == pytest.approx(1)


def test_lanes_are_single_runs_under_the_rbg_generator():
    def noisy(x, *, key):
        return x * jax.random.normal(key)

    with jax.default_prng_impl("rbg"):
        lanes = sweep(noisy, 0.0, gd, {"learning_rate": [1.0, 2.0]}, seeds=2, steps=3)
        assert lanes.params[0, 1] == pytest.approx(float(minimize(noisy, 0.0, gd(1), seed=1, steps=3).params))


@pytest.mark.parametrize("swept", [False, True])
def test_an_accelerator_takes_a_rows_steps_in_one_loop_of_known_length_on_a_donated_carry(swept, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    x0 = jnp.zeros(4)
    options = {"data": (X, Y), "batch_size": 8, "steps": 1250, "record_every": 500, "score": jnp.sum}
    with chunks_called() as chunks:
        if swept:
            found = sweep(squares, x0, gd, {"learning_rate": [0.1, 0.2]}, **options)[0, 0]
        else:
            found = minimize(squares, x0, gd(0.1), **options)
    program, (carry, *_) = chunks[0]
    lines = program.as_text().splitlines()
    assert [re.findall(r"known_trip_count\W+n\W+(\d+)", line) for line in lines if " while(" in line] == [["500"], []]
    assert sum(" conditional(" in line for line in lines) == 1
    assert lines[0].count("-alias") == len(jax.tree.leaves(carry))
    assert not x0.is_deleted()

    monkeypatch.undo()
    jax.clear_caches()
    chex.assert_trees_all_close(found.history, minimize(squares, x0, gd(0.1), **options).history, rtol=1e-3)


@pytest.mark.parametrize("channels", [4, 6], ids=["as patches", "by XLA"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_strides": (2, 3), "padding": ((2, -1), (0, 3))},
        {"window_strides": (2, 1), "rhs_dilation": (1, 2), "feature_group_count": 2},
    ],
)
def test_convolutions_keep_their_numbers(options, channels):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(3, channels, 7, 6)).astype(np.float32)
    kernel = rng.normal(size=(12, channels // options.get("feature_group_count", 1), 3, 2)).astype(np.float32)

    def loss(params):
        arguments = {"window_strides": (1, 1), "padding": "SAME"} | options
        return jnp.mean(jnp.tanh(jax.lax.conv_general_dilated(*params, **arguments)))

    wanted = jax.tree.map(jnp.subtract, (images, kernel), jax.jit(jax.grad(loss))((images, kernel)))
    with chunks_called() as chunks:
        found = minimize(loss, (images, kernel), gd(1), steps=1).params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, wanted)
    if not options and jax.default_backend() == "cpu":
        assert set(re.findall(r"dim_labels=([\w>-]+)", chunks[0][0].as_text())) == {"b01f_01io->b01f"}
