"""Minibatches, fresh samples, keys and iterators."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxgd
from jaxgd import Status, gd, minimize
from jaxgd.batches import sampling
from tests.drivers.common import DATA, SOLUTION, W0, X, Y, assert_same, keep, squares

uniform = jax.jit(sampling.uniform, static_argnums=(2, 3, 4))
epochs = jax.jit(sampling.epochs, static_argnums=(2, 3, 4, 5))


def test_uniform_rows_are_uniform_and_independent():
    draws = np.stack([uniform(np.uint32(seed), np.int32(0), 20_000, 2, 7) for seed in (0, 1)])
    across_steps, in_a_batch, across_seeds = (draws[0, :-1:2], draws[0, 1::2]), draws[0].T, draws
    for a, b in (across_steps, in_a_batch, across_seeds):
        assert stats.chisquare(np.bincount((7 * a + b).ravel())).pvalue > 1e-3


@pytest.mark.parametrize(("n", "size"), [(1, 3), (3, 7), (1009, 64)])
def test_each_row_comes_once_in_each_pass(n, size):
    passes = np.asarray(epochs(np.uint32(0), np.int32(0), n, size, n, 0)).reshape(size, n)
    np.testing.assert_array_equal(np.sort(passes), np.tile(np.arange(n), (size, 1)))


def test_every_order_is_as_likely():
    orders = np.asarray(epochs(np.uint32(5), np.int32(0), 24_000, 4, 4, 0))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    ("t", "size", "n"), [(2**31 - 2, 4096, 10**7 + 19), (123_456_789, 3, 2**31 - 1), (77, 1000, 13)]
)
def test_position_does_not_overflow(t, size, n):
    quotient, remainder = sampling._divmod_product(jnp.uint32(t), size, n)
    assert (int(quotient), int(remainder)) == (t * size // n % 2**32, t * size % n)


def count_rows(w, batch):
    """With gd(1), each step adds to w how often each row is in the batch."""
    return -jnp.sum(w[batch])


def test_growing_batch_runs_across_the_seam():
    options = {"data": np.arange(10), "sampling": "epochs", "record": keep, "record_every": 1}
    seen = minimize(count_rows, np.zeros(10), gd(1), batch_size={0: 3, 2: 4, 4: 8}, steps=6, **options).history["x"]
    assert np.diff(seen.sum(1)).tolist() == [3, 3, 4, 4, 8, 8]
    assert (np.ptp(seen, axis=1) <= 1).all()
    np.testing.assert_array_equal(seen[-1], 3)


def test_seed_decides_the_batches():
    run = functools.partial(minimize, squares, W0, gd(0.05), data=DATA, batch_size=8, steps=1000)
    assert_same(run(seed=1), run(seed=1))
    assert run(seed=1).value != run(seed=2).value
    assert run().value == pytest.approx(float(squares(run().params, DATA)), rel=1e-5)


def test_default_method_for_noisy_gradients():
    result = minimize(squares, W0, data=(100 * X, Y), batch_size=8, steps=5000)
    np.testing.assert_allclose(100 * result.params, SOLUTION, atol=0.02)


def test_fresh_samples_minimise_the_population_risk():
    def draw(key):
        return 3 + jax.random.normal(key, (16,))

    optimizer = gd(jaxgd.schedules.inverse_time(1.0))  # the running mean of all the samples
    result = minimize(lambda m, batch: jnp.mean((m - batch) ** 2) / 2, 0.0, optimizer, data=draw, steps=4000)
    assert result.params == pytest.approx(3, abs=4 / np.sqrt(16 * 4000))
    assert np.ptp(result.history["value"][20:]) < 0.02  # one fixed batch


def test_key_is_fresh_for_steps_and_fixed_for_reports():
    def f(x, *, key):
        return x * jax.random.normal(key)

    history = minimize(f, 1.0, gd(1), steps=500, record=keep, record_every=1).history
    assert stats.kstest(np.diff(history["x"]), "norm").pvalue > 1e-3
    assert np.ptp(history["grad_norm"]) == 0


def batches(size):
    return ((X[i : i + size], Y[i : i + size]) for i in range(0, len(X), size))


def test_iterator_equals_a_python_loop_and_ends_early():
    def three_epochs():
        return itertools.chain(*(batches(64) for _ in range(3)))  # each ends with a short batch

    tx, w = optax.sgd(0.1, 0.9), W0
    state = tx.init(w)
    for batch in three_epochs():
        updates, state = tx.update(jax.grad(squares)(w, batch), state)
        w = w + updates
    result = minimize(squares, W0, jaxgd.sgd(0.1, 0.9), data=three_epochs(), steps=100)
    assert (result.status, result.steps, result.history["step"][-1]) == (Status.FINISHED, 12, 12)
    np.testing.assert_allclose(result.params, w, atol=1e-6)
    assert result.value == pytest.approx(float(squares(w, next(batches(64)))), rel=1e-5)


def test_iterator_may_reuse_its_buffer_and_is_not_read_past_the_end():
    def reusing():
        buffer = np.zeros(1)
        for i in itertools.count():
            buffer[:] = i
            yield buffer

    def f(x, batch):
        return -x * batch[0]

    stream = reusing()
    result = minimize(f, 0.0, gd(1), data=stream, steps=700)
    assert result.params == sum(range(700))
    assert minimize(f, result, gd(1), data=stream, steps=300).params == sum(range(1000))
    assert next(stream) == 1000


def test_ctrl_c_while_reading_keeps_the_steps_taken():
    def interrupted():
        yield from np.ones(300)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        minimize(lambda x, batch: -x * batch, 0.0, gd(1), data=interrupted(), steps=1000)
    assert caught.value.result.params == caught.value.result.steps > 0
