"""Training code as its users write it gives the right model, or a clear error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxgd
from jaxgd import Status, minimize, sweep
from tests.drivers.common import DATA, W0, X, Y, assert_same, squares


def noisy(w, batch, key=None):
    return squares(w if key is None else w + jax.random.normal(key, w.shape), batch)


def test_a_key_that_is_named_is_given_unless_the_user_has_filled_it():
    def run(objective, **options):
        return minimize(objective, W0, jaxgd.gd(0.1), data=DATA, steps=3, **options).params

    with_key = run(lambda w, batch, *, key: noisy(w, batch, key))
    assert_same(run(noisy), with_key)
    assert_same(run(lambda w, batch, key: noisy(w, batch, key)), with_key)
    without = run(squares)
    assert not np.allclose(with_key, without)
    assert_same(run(noisy, args=(None,)), without)
    np.testing.assert_allclose(run(jax.jit(functools.partial(noisy, key=None))), without, rtol=1e-6)


def activated(w, batch=DATA, act=jax.nn.relu):
    return squares(act(w), batch)


@pytest.mark.parametrize("who", ["score", "record", "x0", "model_state"])
def test_a_default_for_a_setting_is_refused(who):
    arguments = {"x0": W0, who: lambda _, act=jax.nn.relu: W0}
    with pytest.raises(ValueError, match=f"{who} has a default for 'act'"):
        sweep(activated, optimizer=jaxgd.gd(0.1), grid={"act": [jnp.tanh]}, data=DATA, steps=1, **arguments)


def test_a_setting_that_partial_binds_stays_bound():
    score = functools.partial(activated, act=jnp.sin)
    runs = sweep(activated, W0, jaxgd.gd(0.1), {"act": [jnp.tanh]}, data=DATA, steps=3, score=score)
    np.testing.assert_allclose(runs.score[0, 0], score(runs.params[0, 0]), rtol=1e-6)


def test_a_setting_named_steps_is_refused():
    with pytest.raises(ValueError, match='cannot hold "steps"'):
        sweep(squares, W0, lambda steps: jaxgd.gd(1 / steps), {"steps": [10, 20]}, data=DATA, steps=10)


def test_frames_in_different_orders_are_refused():
    with pytest.raises(ValueError, match=r"data\[1\].loc\[data\[0\].index\]"):
        minimize(squares, W0, data=(pd.DataFrame(X), pd.Series(Y).sort_values()))


class Loader:
    """Four batches a pass, shuffled by a seed."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return ((X[rows], Y[rows]) for rows in self.rng.permutation(200).reshape(4, 50))


def test_a_loader_is_iterated_again_and_resumes_exactly(tmp_path):
    run = functools.partial(minimize, squares, W0, jaxgd.gd(0.1))
    loader = Loader()
    by_hand = W0
    for rows, targets in [batch for _ in range(5) for batch in loader]:
        by_hand = by_hand - 0.1 * rows.T @ (rows @ by_hand - targets) / 50
    whole = run(data=Loader(), steps=20)
    np.testing.assert_allclose(whole.params, by_hand, rtol=1e-5)
    run(data=Loader(), steps=7, checkpoint=tmp_path)
    assert_same(run(data=Loader(), steps=20, checkpoint=tmp_path).params, whole.params)
    with pytest.warns(UserWarning, match="ran out of batches after 4 of the run's 20 steps"):
        assert run(data=iter(Loader()), steps=20).status is Status.FINISHED


def test_patience_warns_of_a_score_that_is_nan():
    options = {"data": DATA, "steps": 20, "patience": 2, "record_every": 5}
    with pytest.warns(UserWarning, match="score is NaN"):
        minimize(squares, W0, jaxgd.gd(0.1), score=lambda w: jnp.nan * w[0], **options)


def test_pruning_keeps_a_lane_whose_best_row_lies_behind_it():
    def overfits(x):
        return (x - 10) ** 2  # x moves by the learning rate at each step, and rows are 1 step apart

    grid = {"learning_rate": [5.0, 0.011, 0.012, 0.013]}
    runs = sweep(jnp.negative, 0.0, jaxgd.gd, grid, steps=64, score=overfits, patience=99, record_every=1, prune=True)
    assert runs.status[:, 0].tolist() == [Status.FINISHED, Status.PRUNED, Status.PRUNED, Status.FINISHED]


@pytest.mark.parametrize("steps", [1, 3, 20_000])
def test_a_moving_average_is_right_from_the_first_step_and_at_any_length(steps):
    result = minimize(jnp.negative, 1.0, jaxgd.averaged(optax.sgd(1.0), decay=0.99), steps=steps)
    points = 1.0 + np.arange(steps)
    np.testing.assert_allclose(result.params, np.average(points, weights=0.99 ** points[::-1]), rtol=1e-5)


def test_weights_that_overflow_say_so():
    with pytest.raises(jaxgd.DivergedError, match="pass it decay="):
        minimize(jnp.square, 1.0, jaxgd.averaged(jaxgd.gd(0.1), lambda t: 0.99**-t), steps=10_000)
