"""Steps report their own loss and metrics. A run on batches that has a score shows their means, and reads no more."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import Status, gd, minimize, sweep
from jaxgd.batches import sampling
from jaxgd.drivers.host import runner
from tests.drivers.common import DATA, W0, X, Y, assert_same, compiles_nothing, squares

BATCH = 8
RATE = 0.01


def validation(w):
    return squares(w, (X[:20], Y[:20]))


def with_bias(w, batch):
    return squares(w, batch), {"bias": jnp.mean(batch[0] @ w - batch[1]), "rows": len(batch[1])}


def run(steps, x0=W0, **changes):
    arguments = {"objective": with_bias, "optimizer": gd(RATE), "data": DATA, "batch_size": BATCH, "has_aux": True}
    return minimize(x0=x0, steps=steps, **arguments | {"score": validation} | changes)


def by_hand(steps, batch_size=BATCH, l1=0.0):
    """Each step's loss, bias and gradient norm, in NumPy."""
    w, found = np.zeros(4), []
    for rows in np.asarray(sampling.uniform(np.uint32(0), np.int32(0), steps, batch_size, len(X))):
        error = X[rows] @ w - Y[rows]
        grad = X[rows].T @ error / batch_size
        found.append((np.mean(error**2) / 2 + l1 * np.abs(w).sum(), error.mean(), np.linalg.norm(grad)))
        w = w - RATE * grad
        w = np.sign(w) * np.maximum(np.abs(w) - RATE * l1, 0)
    return np.transpose(found)


def means_between(edges, values):
    return [values[start:end].mean() for start, end in itertools.pairwise(edges)]


def assert_rows_are_means(history, l1=0.0):
    steps = np.asarray(history["step"])
    losses, biases, norms = by_hand(int(steps[-1]), l1=l1)
    np.testing.assert_allclose(history["value"], [losses[0], *means_between(steps, losses)], rtol=1e-4)
    np.testing.assert_allclose(history["bias"], [biases[0], *means_between(steps, biases)], atol=1e-5)
    np.testing.assert_allclose(history["grad_norm"], [norms[0], *norms[steps[1:] - 1]], rtol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_rows_are_means_over_the_batches_since_the_row_before(seed):
    rng = np.random.default_rng(seed)
    steps, every = int(rng.integers(1, 3000)), [None, 1, 37, 1031][seed]
    result = run(steps, record_every=every)
    assert_rows_are_means(result.history)
    assert (result.value, result.grad_norm) == (result.history["value"][-1], result.history["grad_norm"][-1])
    assert result.score == pytest.approx(float(validation(result.params)), rel=1e-5)


def test_the_penalty_counts_and_a_traced_run_agrees():
    options = {"prox": jaxgd.prox.l1(0.3), "record_every": 30}
    assert_rows_are_means(run(100, **options).history, l1=0.3)
    assert_rows_are_means(jax.jit(lambda w: run(100, w, **options))(W0).history, l1=0.3)


def test_a_mean_has_its_derivative():
    def value(rate):
        return run(20, optimizer=gd(rate), record_every=10).value

    assert jax.grad(value)(0.01) == pytest.approx(float(value(0.011) - value(0.009)) / 0.002, rel=0.01)


@pytest.mark.parametrize("has_score", [False, True])
def test_only_a_run_without_a_score_passes_over_its_rows(has_score, tmp_path):
    sizes = set()

    def loss(w, batch):
        sizes.add(len(batch[1]))
        return squares(w, batch)

    options = {"data": DATA, "batch_size": BATCH, "steps": 50, "score": validation if has_score else None}
    first = minimize(loss, W0, gd(RATE), prox=jaxgd.prox.box(-1, 1), checkpoint=tmp_path, **options)
    minimize(loss, first, gd(RATE), prox=jaxgd.prox.box(-1, 1), **options)
    sweep(loss, W0, gd, {"learning_rate": [0.01, 0.1, 0.2]}, prune=True, **options)
    assert max(sizes) == (BATCH if has_score else len(X))


def test_folds_count_as_a_score_and_report_on_data_means_their_training_rows():
    own = np.arange(200) % 2 == 1
    swept = functools.partial(sweep, squares, W0, gd(RATE), data=DATA, batch_size=BATCH, steps=40, folds=own)
    alone = functools.partial(minimize, squares, W0, gd(RATE), data=(X[~own], Y[~own]), batch_size=BATCH, steps=40)
    assert swept()[0, 1].value == pytest.approx(float(alone(score=validation).value), rel=1e-5)
    assert swept(report_on=DATA)[0, 1].value == pytest.approx(float(alone().value), rel=1e-5)


def test_what_keeps_its_reports():
    problem = jaxgd.problems.least_squares(X, Y)
    scored = functools.partial(minimize, x0=W0, optimizer=gd(0.1), steps=30, score=validation)
    for result in (
        scored(squares, data=DATA, batch_size=BATCH, report_on=DATA),
        scored(squares, data=DATA),
        scored(squares, data=DATA, batch_size=BATCH, tol=100.0),
        scored(problem, batch_size=BATCH),
    ):
        assert result.value == pytest.approx(float(squares(result.params, DATA)), rel=1e-5)


@pytest.mark.parametrize("steps", [8, 100, 1000, 30_000])
def test_default_rows_are_even_and_more_where_the_score_is_cheap(steps):
    many = np.tile(X, (500, 1)), np.tile(Y, 500)
    cheap, costly = (run(steps, score=score).history["step"] for score in (jnp.sum, lambda w: squares(w, many)))
    for rows in (cheap, costly):
        assert 9 <= len(rows) <= 129
        assert rows.tolist() == [*range(0, steps, rows[1]), steps]
    assert len(costly) <= 17
    assert steps < 30_000 or len(cheap) > 64


def test_rows_that_are_thinned_out_are_merged_and_new_steps_compile_nothing():
    run(10, score=jnp.sum)
    with compiles_nothing():
        result = run(20_001, score=jnp.sum)
    assert_rows_are_means(result.history)


def test_a_scored_sweep_plots_curves():
    many = np.tile(X, (20, 1)), np.tile(Y, 20)
    runs = sweep(
        squares, W0, gd, {"learning_rate": [0.01, 0.1]}, data=many, batch_size=32, steps=1000, score=validation
    )
    assert [len(line.get_xdata()) > 8 for line in runs.plot("score")[0].lines] == [True, True]


@pytest.mark.parametrize("every", [None, 100])
def test_the_means_do_not_depend_on_how_a_run_is_cut(every, tmp_path, monkeypatch):
    whole = run(1000, record_every=every)
    assert_same(run(667, run(333, record_every=every), record_every=every).params, whole.params)
    assert_same(run(100, run(900, record_every=every), record_every=every), whole)
    monkeypatch.setattr(runner, "CHUNK_SECONDS", 1e-4)
    for steps in (850, 901, 1000):
        resumed = run(steps, record_every=every, checkpoint=tmp_path)
    assert_same(resumed, whole)


def test_a_checkpoint_whose_rows_move_apart_keeps_true_means(tmp_path):
    for steps in (20, 45, 333, 400, 5000):
        result = run(steps, checkpoint=tmp_path)
        assert result.history["step"].tolist() == run(steps).history["step"].tolist()
        assert_rows_are_means(result.history)
    np.testing.assert_allclose(result.batch_values, run(5000).batch_values, rtol=1e-5)
    with pytest.raises(ValueError, match="report_on"):
        run(6000, checkpoint=tmp_path, report_on=DATA)


def test_each_lane_has_the_batch_values_of_its_own_batches():
    runs = sweep(squares, W0, gd(RATE), {"batch_size": [4, 64]}, data=DATA, steps=3001)
    for lane, size in enumerate((4, 64)):
        wanted = means_between([*runs.batch_steps, 3001], by_hand(3001, size)[0])
        np.testing.assert_allclose(runs.batch_values[lane, 0], wanted, rtol=1e-4)


@pytest.mark.parametrize("score", [None, validation])
def test_a_blow_up_ends_the_run_in_its_block(score):
    many = np.tile(X, (500, 1)), np.tile(Y, 500)
    late = gd(lambda t: jnp.where(t < 2000, RATE, 5.0))
    result = minimize(squares, W0, late, data=many, batch_size=BATCH, steps=10**6, score=score, throw=False)
    assert (result.status, result.value) == (Status.DIVERGED, np.inf)
    assert 2000 < result.evaluations <= 2000 + 2 * 1024
    assert np.isfinite(result.params).all()
    assert (np.array(result.batch_steps)[~(result.batch_values < 10)] > 1800).all()
    assert not np.isfinite(result.batch_values[-1])


@pytest.mark.parametrize("every", [1, 5])
def test_a_batch_that_the_optimizer_skips_is_no_divergence(every):
    batches = [np.float32(np.nan if t % 5 == 4 else 1) for t in range(21)]
    optimizer = optax.apply_if_finite(optax.sgd(1.0), 3)
    result = minimize(
        lambda x, batch: -x * batch, 0.0, optimizer, data=iter(batches), steps=21, score=jnp.abs, record_every=every
    )
    assert (result.status, result.params) == (Status.FINISHED, 17)
    assert every == 1 or result.history["value"][1] == -1.5


def test_a_loss_that_turns_nan_under_finite_gradients_is_divergence():
    result = minimize(
        lambda x, batch: jnp.log(x), 1.0, gd(0.3), data=Y, batch_size=1, steps=99, score=jnp.abs, throw=False
    )
    assert result.status == Status.DIVERGED


def test_metrics_whose_shape_is_the_batchs_are_refused():
    with pytest.raises(ValueError, match="report_on=data"):
        run(9, objective=lambda w, batch: (squares(w, batch), {"y": batch[1]}), batch_size={0: 2, 4: 3})


@pytest.mark.parametrize(("first_steps", "first_every", "every"), [(20, 16, 2), (10, 10, 4), (21, 7, 14), (30, 20, 40)])
def test_a_result_goes_on_with_true_means_at_another_spacing(first_steps, first_every, every):
    assert_rows_are_means(run(50, run(first_steps, record_every=first_every), record_every=every).history)


@pytest.mark.parametrize("sizes", [[8, None], [None, 8]])
def test_a_sweep_in_which_some_lanes_have_no_batches_reports_for_all(sizes):
    runs = sweep(squares, W0, gd(RATE), {"batch_size": sizes}, data=DATA, steps=50, score=validation)
    np.testing.assert_allclose(runs.value[:, 0], [squares(w, DATA) for w in runs.params[:, 0]], rtol=1e-5)


def test_a_huge_gradient_is_no_divergence():
    result = minimize(lambda x, batch: 1e20 * x, 1.0, gd(1e-30), data=Y, batch_size=1, steps=20, score=jnp.abs)
    assert (result.status, result.history["grad_norm"][0]) == (Status.FINISHED, np.float32(1e20))


OUTLIER = X, np.where(np.arange(200) == 7, 1e5, Y)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"data": OUTLIER, "optimizer": optax.chain(optax.clip(1.0), optax.sgd(0.05))}, Status.FINISHED),
        ({"optimizer": gd(lambda t: jnp.where(t < 8, 4.0, 0.2)), "record_every": 500}, Status.FINISHED),
        ({"optimizer": gd(lambda t: jnp.where(t < 499, 0.1, 1e6))}, Status.DIVERGED),
        ({"optimizer": gd(30.0), "record_every": 10, "patience": 3}, Status.DIVERGED),
    ],
    ids=["an outlier", "a spike that passes", "the last step", "with patience"],
)
def test_divergence_is_judged_at_the_parameters_and_not_by_a_mean(changes, status):
    assert run(500, throw=False, **changes).status == status


@pytest.mark.parametrize("bad", [0, 40])
def test_the_first_or_the_last_batch_may_be_skipped(bad):
    def batches():
        return (np.float32(np.nan if t == bad else 1) for t in range(41))

    call = functools.partial(minimize, lambda x, batch: -x * batch, 0.0, steps=41, score=jnp.abs)
    result = call(optax.apply_if_finite(optax.sgd(1.0), 3), data=batches())
    assert (result.status, result.params) == (Status.FINISHED, 40)
    with pytest.raises(jaxgd.DivergedError, match="diverged" if bad else "not finite at x0"):
        call(optax.sgd(1.0), data=batches())


def test_a_metric_is_the_mean_over_the_batches_that_have_one():
    def loss(x, batch):
        return x * batch, {"ratios": jnp.array([batch / batch, 2.0])}

    result = minimize(loss, 0.0, gd(0.1), data=iter(np.arange(80.0) % 3), steps=80, has_aux=True, score=jnp.abs)
    assert result.history["ratios"][1:].tolist() == [[1, 2]] * 10


def test_a_result_with_reports_goes_on_with_them():
    result = run(25, run(25, report_on=DATA, record_every=10), record_every=10)
    assert_same(result, run(50, report_on=DATA, record_every=10))
    with pytest.raises(ValueError, match=r"history\['x'\] must keep its shape"):
        run(1, run(1, record=lambda w: {"x": w}), record=lambda w: {"x": w[:2]})
