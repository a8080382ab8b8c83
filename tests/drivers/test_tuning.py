"""Lists of settings, several optimizers, shapes, folds, paths and pruning."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.linear_model import LassoCV
from sklearn.model_selection import ParameterSampler, PredefinedSplit

import jaxgd
from jaxgd import Status, gd, minimize, problems, sweep
from jaxgd.drivers.options import Options
from jaxgd.drivers.sweep import folds
from tests.drivers.common import DATA, W0, X, Y, assert_same, bowl, chunks_called, squares


def test_a_sampled_list_is_one_mapped_program():
    space = {"learning_rate": stats.loguniform(0.01, 0.4), "center": stats.norm()}
    settings = list(ParameterSampler(space, 6, random_state=0))
    with chunks_called() as chunks:
        runs = sweep(bowl, 0.0, gd, settings, steps=3)
    assert len({id(program) for program, _ in chunks}) == 1
    wanted = [each["center"] * (1 - (1 - 2 * each["learning_rate"]) ** 3) for each in settings]
    np.testing.assert_allclose(runs.params, np.c_[wanted], rtol=1e-5)
    assert runs.best().hyperparams == settings[runs.value.argmin()]
    assert runs.plot()[1].get_xlabel() == "learning_rate"


def test_each_factory_gets_the_settings_that_it_names(tmp_path):
    factories = {"nag": jaxgd.nag, "adamw": optax.adamw}
    runs = sweep(bowl, 2.0, factories, {"learning_rate": [0.1, 0.2], "weight_decay": [0.5]}, steps=4)
    assert runs.params.shape == (2, 2, 1, 1)
    for i, optimizer in enumerate([jaxgd.nag(0.2), optax.adamw(0.2, weight_decay=0.5)]):
        assert runs[i, 1, 0, 0].params == pytest.approx(float(minimize(bowl, 2.0, optimizer, steps=4).params))
    assert list(runs.best().hyperparams) == ["optimizer", "learning_rate", "weight_decay"]
    assert runs.to_dataframe()["optimizer"].tolist() == ["nag", "nag", "adamw", "adamw"]
    assert [text.get_text() for text in runs.plot()[1].get_legend().get_texts()] == [
        "nag, weight_decay=0.5",
        "adamw, weight_decay=0.5",
    ]
    runs.save(tmp_path)
    assert minimize(bowl, jaxgd.load(tmp_path)[1, 1, 0, 0], optimizer, steps=1).steps == 5


def test_settings_may_change_shapes():
    def init(key, width):
        return jnp.ones(width)

    def loss(w, batch, scale=1.0):
        return -scale * w.sum() * len(batch), {"rows": len(batch)}

    settings = [{"width": 2, "batch_size": 3, "scale": 2.0}, {"width": 5, "batch_size": 4, "scale": 3.0}]
    runs = sweep(loss, init, gd(1), settings, data=Y, steps=1, has_aux=True, score=lambda w, width: width)
    assert runs.params is None
    assert [runs[i, 0].params.tolist() for i in (0, 1)] == [[7] * 2, [13] * 5]
    assert runs.best().params.shape == (2,)
    assert runs.to_dataframe()[["score", "rows"]].to_numpy().tolist() == [[2, 3], [5, 4]]
    assert "rows" in str(runs)


def test_a_float_that_cannot_be_traced_is_named_once():
    def factory(learning_rate):
        return gd(optax.warmup_cosine_decay_schedule(0.0, learning_rate, 2, 10))

    with pytest.warns(UserWarning, match="learning_rate cannot be traced.*peak of 1") as caught:
        runs = sweep(bowl, 2.0, factory, {"learning_rate": [0.1, 0.2]}, steps=5)
    assert len(caught) == 1
    assert runs.params[0, 0] > runs.params[1, 0]


def test_a_fold_trains_on_the_others_and_is_scored_on_its_own():
    of_row, options = np.arange(200) % 3, {"batch_size": 8, "steps": 30}
    runs = sweep(squares, W0, gd, {"learning_rate": [0.001, 0.1]}, data=DATA, folds=of_row, seeds=2, **options)
    assert runs.params.shape == (2, 2, 3, 4)
    own = of_row == 2
    alone = minimize(squares, W0, gd(0.1), data=(X[~own], Y[~own]), seed=1, **options)
    np.testing.assert_allclose(runs[1, 1, 2].params, alone.params, atol=1e-5)
    assert runs.score[1, 1, 2] == pytest.approx(float(squares(alone.params, (X[own], Y[own]))), rel=1e-4)
    best = runs.best()
    assert best.score == pytest.approx(runs.score[1].mean())
    np.testing.assert_array_equal(best.params, runs.params[1, runs.score[1].mean(1).argmin(), 0])


def test_folds_share_out_sorted_classes():
    labels = np.repeat([0, 1], [190, 10])
    of_row = folds.read_folds(5, problems.logistic(X, labels), Options())
    assert np.bincount(of_row).tolist() == [40] * 5
    assert np.bincount(of_row[labels == 1]).tolist() == [2] * 5


LASSO_X = np.random.default_rng(1).normal(size=(61, 30)).astype(np.float32)
LASSO_Y = LASSO_X[:, :3].sum(1) + np.random.default_rng(2).normal(size=61).astype(np.float32)
LASSO, STRENGTHS = problems.least_squares(LASSO_X, LASSO_Y), np.geomspace(0.003, 1, 12)
FOLDS = np.arange(61) % 4


def test_folds_on_a_lasso_pick_scikit_learns_penalty():
    with chunks_called() as chunks:
        runs = sweep(LASSO, grid={"l1": STRENGTHS}, folds=FOLDS)
    assert len({id(program) for program, _ in chunks}) == 1
    peer = LassoCV(alphas=STRENGTHS, cv=PredefinedSplit(FOLDS), fit_intercept=False, tol=1e-8, max_iter=10**5)
    peer.fit(LASSO_X.astype(float), LASSO_Y)
    assert runs.best().hyperparams["l1"] == pytest.approx(peer.alpha_)
    np.testing.assert_allclose(2 * runs.score[::-1, 0], peer.mse_path_, rtol=0.01)
    assert (runs.status == Status.CONVERGED).all()


def test_a_path_starts_warm_and_goes_on_after_ctrl_c(tmp_path):
    def interrupt(row):
        if row["hyperparams"]["l1"] < 0.05 and row["step"] > 0:
            raise KeyboardInterrupt

    options = {"grid": {"l1": STRENGTHS}, "folds": FOLDS, "record_every": 1}
    whole = sweep(LASSO, **options)
    first_values = whole.history["value"][..., 0]
    assert (first_values[0] < first_values[-1] / 3).all()
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep(LASSO, checkpoint=tmp_path, callback=interrupt, **options)
    assert caught.value.result.status[[0, -1], 0, 0].tolist() == [Status.OUT_OF_STEPS, Status.CONVERGED]
    assert_same(sweep(LASSO, checkpoint=tmp_path, **options), whole)


def noisy_bowl(x, *, key):
    return jnp.sum(jnp.geomspace(0.02, 1, 20) * x**2 / 2 + 0.3 * jax.random.normal(key, (20,)) * x)


def decaying(learning_rate):
    schedule = optax.cosine_decay_schedule(1.0, 1024)
    return optax.sgd(lambda step: learning_rate * schedule(step))


def test_pruning_sees_through_the_noise_of_a_step_that_will_decay():
    options = {"steps": 1024, "seeds": 4, "score": lambda x: jnp.sum(jnp.geomspace(0.02, 1, 20) * x**2)}
    grid = {"learning_rate": np.geomspace(1e-3, 1.5, 16)}
    full = sweep(noisy_bowl, np.full(20, 30.0), decaying, grid, **options)
    with chunks_called() as chunks:
        pruned = sweep(noisy_bowl, np.full(20, 30.0), decaying, grid, prune=True, **options)
    assert len({id(program) for program, _ in chunks}) == 1
    assert pruned.best().score < 1.5 * full.best().score
    assert pruned.steps.sum() / full.steps.sum() == 5 / 16
    patient = sweep(noisy_bowl, np.full(20, 30.0), decaying, grid, prune=300, **options)
    assert np.unique(patient.steps).tolist() == [300, 512, 1024]


def test_a_float_that_configures_the_model_runs_apart(tmp_path):
    def init(key, rate):
        return {"w": jnp.zeros(()), "dropout": eqx.nn.Dropout(rate)}

    runs = sweep(lambda p: (p["w"] - p["dropout"].p) ** 2, init, gd(0.5), {"rate": [0.25, 0.5]}, steps=1)
    assert [runs[i, 0].params["w"] for i in (0, 1)] == [0.25, 0.5]
    runs.save(tmp_path)
    assert jaxgd.load(tmp_path, like=init)[1, 0].params["dropout"].p == 0.5


def test_a_path_that_ran_out_of_steps_goes_on_with_more(tmp_path):
    options = {"grid": {"l1": STRENGTHS}, "folds": FOLDS, "record_every": 1, "tol": 1e-5, "checkpoint": tmp_path}
    assert Status.OUT_OF_STEPS in sweep(LASSO, steps=0, **options).status[1:]
    assert (sweep(LASSO, steps=100, **options).status == Status.CONVERGED).all()
    assert (jaxgd.load(tmp_path).status == Status.CONVERGED).all()


def test_a_path_that_ends_at_the_step_that_it_had_reached_before_is_saved(tmp_path):
    options = {"grid": {"l1": [0.003, 0.03, 0.3, 30.0]}, "tol": 1e-5, "checkpoint": tmp_path}
    for steps in (0, 1, 2, 3, 1000):
        runs = sweep(LASSO, steps=steps, **options)
        assert_same(jaxgd.load(tmp_path), runs)
