"""JAX's own switches, and threads, work as they do for a hand-written loop."""

import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgd import gd, minimize, sweep
from tests.drivers.common import DATA, W0, bowl, squares

OPTIONS = {"data": DATA, "batch_size": 8, "steps": 5}
CALLS = {
    "run": lambda f: minimize(f, W0, optax.adam(0.1), **OPTIONS),
    "scored": lambda f: minimize(f, W0, optax.adam(0.1), score=jnp.sum, patience=9, record_every=2, **OPTIONS),
    "sweep": lambda f: sweep(f, W0, optax.adam, {"learning_rate": [0.1, 0.2, 0.3]}, prune=True, **OPTIONS),
    "to tol": lambda f: minimize(f, W0, gd(0.5), data=DATA, tol=0.01),
}


@pytest.mark.parametrize("name", CALLS)
def test_disable_jit_shows_the_objective_concrete_batches(name):
    seen = []

    def loss(w, batch):
        if not isinstance(batch[1], jax.core.Tracer):
            seen.append(float(batch[1][0]))
        return squares(w, batch)

    with jax.disable_jit():
        found = CALLS[name](loss)
    assert len(seen) >= 5
    np.testing.assert_allclose(found.params, CALLS[name](squares).params, atol=1e-5)


@pytest.mark.parametrize("name", [*CALLS, "default"])
def test_a_healthy_run_passes_debug_nans_and_debug_infs(name):
    call = CALLS.get(name, lambda f: minimize(f, W0, data=DATA))
    with jax.debug_nans(True), jax.debug_infs(True):
        found = call(squares)
    np.testing.assert_array_equal(found.params, call(squares).params)


@pytest.mark.parametrize("start", [-1.0, 0.5, 300.5])
@pytest.mark.parametrize("swept", [False, True])
def test_debug_nans_names_the_operation(start, swept):
    def loss(x):
        return x + 1e-6 * jnp.sqrt(x)

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*sqrt"):
        if swept:
            sweep(loss, start, gd, {"learning_rate": [1e-4, 1.0]}, steps=1000)
        else:
            minimize(loss, start, gd(1.0), steps=1000)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_debug_nans_follows_a_blow_up_to_its_first_nan(batch_size):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        minimize(squares, W0, optax.sgd(5.0), data=DATA, batch_size=batch_size, steps=1000)


def test_debug_nans_sees_a_batch_that_the_means_leave_out():
    def loss(x, batch):
        return x**2 + jnp.log(batch).mean()

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*log"):
        minimize(loss, 1.0, gd(0.1), data=np.linspace(-0.01, 1, 200), batch_size=1, steps=3000, score=jnp.abs)


def test_debug_infs_names_the_operation_and_a_score_is_watched_too():
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"inf.*exp"):
        minimize(lambda x: -jnp.exp(x), 0.0, gd(1.0), steps=100)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"nan.*log"):
        minimize(bowl, -3.0, gd(0.1), steps=100, score=jnp.log)


def test_a_setting_of_one_thread_holds_for_a_sweeps_threads_and_none_outlives_it():
    before = set(threading.enumerate())
    with jax.enable_x64(True):
        runs = sweep(bowl, np.float64(2), gd, {"learning_rate": np.linspace(1e-12, 2e-12, 40)}, steps=1)
    np.testing.assert_allclose(2 - runs.params[:, 0], np.linspace(2e-12, 4e-12, 40), rtol=1e-3)
    assert set(threading.enumerate()) <= before


def test_a_thread_may_outlive_the_main_one():
    code = """
import threading, jaxgd
def work():
    threading.main_thread().join()
    print(jaxgd.minimize(lambda x: x * x, 1.0, jaxgd.gd(0.5), steps=1).status.name)
    print(jaxgd.sweep(lambda x: x * x, 1.0, jaxgd.gd, {"learning_rate": [0.5] * 40}, steps=1).params.max())
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["FINISHED", "0.0"]
