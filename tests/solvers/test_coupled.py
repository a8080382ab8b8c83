"""The default method under proxes that couple variables, on columns in their raw units, against cvxpy."""

import warnings

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgd
from jaxgd import Status, minimize, problems, prox
from jaxgd.prox.base import scaled

ROWS = 300
GROUPS = np.array([0, 0, 1, 1, 2, 2])


def table(seed):
    """An income, an age, a flag, a rate, a distance and a count, each with a like share in the target."""
    rng = np.random.default_rng(seed)
    columns = [
        rng.lognormal(10.5, 0.5, ROWS),
        rng.uniform(18, 80, ROWS),
        rng.random(ROWS) < 0.4,
        rng.normal(0.05, 0.02, ROWS),
        rng.exponential(900, ROWS),
        rng.poisson(3, ROWS),
    ]
    X = np.column_stack(columns).astype(np.float32).astype(float)
    w = rng.normal(size=6) / X.std(0)
    return X, (X @ w + rng.normal(size=ROWS)).astype(np.float32).astype(float), w


def sets(w, seed):
    """For each name, jaxgd's prox; and cvxpy's penalty and constraints on a variable. Each cuts w off."""
    A = np.random.default_rng(seed).normal(size=(2, 6))
    l1, l2, level = np.abs(w).sum() / 2, np.linalg.norm(w) / 2, w.sum() - np.abs(w).sum() / 4
    return {
        "simplex": (prox.simplex(l1), lambda x: (0, [x >= 0, cp.sum(x) == l1])),
        "l1_ball": (prox.l1_ball(l1), lambda x: (0, [cp.norm1(x) <= l1])),
        "l2_ball": (prox.l2_ball(l2), lambda x: (0, [cp.norm2(x) <= l2])),
        "halfspace": (prox.halfspace(np.ones(6), level), lambda x: (0, [cp.sum(x) <= level])),
        "affine": (prox.affine(A, [1, 0]), lambda x: (0, [A @ x == [1, 0]])),
        "group_lasso": (
            prox.group_lasso(0.01, groups=GROUPS),
            lambda x: (0.01 * sum(cp.norm2(x[g == GROUPS]) for g in range(3)), []),
        ),
    }


NAMES = list(sets(np.ones(6), 0))


def squares(w, data):
    return jnp.mean((data[0] @ w - data[1]) ** 2) / 2


def by_cvxpy(X, y, terms):
    """The minimum; and a function that gives a point's value and how far it breaks the constraints."""
    sizes = np.sqrt(np.mean(X**2, 0))
    u = cp.Variable(X.shape[1])
    penalty, constraints = terms(cp.multiply(u, 1 / sizes))
    objective = cp.sum_squares((X / sizes) @ u - y) / (2 * len(y)) + penalty
    least = cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)

    def judge(x):
        u.value = np.asarray(x, float) * sizes
        return objective.value, max((np.max(each.violation()) for each in constraints), default=0) / np.abs(x).max()

    return least, judge


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("as_problem", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_raw_columns_match_cvxpy(name, dtype, as_problem):
    for seed in range(4):
        X, y, w = table(seed)
        ours, terms = sets(w, seed)[name]
        with jax.enable_x64(dtype is np.float64):
            if as_problem:
                result = minimize(problems.least_squares(X, y), prox=ours)
            else:
                result = minimize(squares, np.zeros(6), data=(X, y), prox=ours)
        least, judge = by_cvxpy(X, y, terms)
        value, violation = judge(result.params)
        assert (result.status, result.steps < 2000) == (Status.CONVERGED, True)
        assert value == pytest.approx(least, rel=1e-4 if dtype is np.float32 else 1e-6)
        assert violation < 30 * np.finfo(dtype).eps


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_any_units_of_the_columns_give_the_minimum(name):
    rng = np.random.default_rng(NAMES.index(name))
    for seed in range(6):
        X = (rng.normal(size=(ROWS, 6)) + 0.5) * 10.0 ** rng.integers(-3, 4, 6)
        X = X.astype(np.float32).astype(float)
        w = rng.normal(size=6) / X.std(0)
        y = X @ w + rng.normal(size=ROWS)
        ours, terms = sets(w, seed)[name]
        result = minimize(squares, np.zeros(6), data=(X, y), prox=ours)
        least, judge = by_cvxpy(X, y, terms)
        value, violation = judge(result.params)
        assert (result.status, value <= least * (1 + 1e-4), violation < 1e-5) == (Status.CONVERGED, True, True)


@pytest.mark.parametrize("name", NAMES)
def test_a_scaled_prox_is_the_prox_of_the_scaled_penalty(name, x64):
    rng = np.random.default_rng(0)
    ours, terms = sets(rng.normal(size=6), 0)[name]
    for _ in range(5):
        scale, z, u = 2.0 ** rng.integers(-4, 5, 6), 3 * rng.normal(size=6), cp.Variable(6)
        penalty, constraints = terms(cp.multiply(scale, u))
        cp.Problem(cp.Minimize(penalty + cp.sum_squares(u - z) / (2 * 40)), constraints).solve(cp.CLARABEL)
        np.testing.assert_allclose(scaled(ours, jnp.asarray(scale))(jnp.asarray(z), 40.0), u.value, atol=2e-3)


def stiff(x):
    return (x[0] - 0.7) ** 2 + (x[1] - 0.2) ** 2 + (1e5 * x[2] - 1e4) ** 2


def test_a_stiff_variable_hides_no_other():
    result = minimize(stiff, np.full(3, 1 / 3), prox=prox.simplex())
    assert result.status is Status.CONVERGED
    np.testing.assert_allclose(result.params, [0.7, 0.2, 0.1], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"optimizer": jaxgd.nag(jaxgd.backtracking()), "prox": prox.simplex()}, {"prox": lambda x, _: prox.simplex()(x)}],
    ids=["a named optimizer", "a prox of the user's"],
)
@pytest.mark.slow
def test_a_method_that_takes_one_step_for_all_says_so(options):
    with pytest.warns(jaxgd.ConvergenceWarning):
        assert minimize(stiff, np.full(3, 1 / 3), **options).status is not Status.CONVERGED


@pytest.mark.parametrize("strength", [*(pytest.param(tiny, marks=pytest.mark.slow) for tiny in (1e-9, 1e-5)), 1e-3])
def test_a_tiny_penalty_still_counts(strength):
    rng = np.random.default_rng(0)
    truth, seen = rng.normal(size=(24, 2)) @ rng.normal(size=(2, 18)), rng.random((24, 18)) < 0.6

    def misfit(M):
        return jnp.sum(seen * (M - truth) ** 2) / 2

    with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
        result = minimize(misfit, np.zeros((24, 18)), prox=prox.nuclear(strength))
    is_completed = np.abs(result.params - truth).max() < 0.1
    assert is_completed == (result.status is Status.CONVERGED)
    assert is_completed or strength < 1e-3


@pytest.mark.slow
def test_a_curvature_that_fades_hides_no_gain():
    def free_energy(x, costs):
        return costs @ x + jnp.sum(x * jnp.log(x + 1e-30))

    for seed in range(20):
        costs = 5 * np.random.default_rng(seed).normal(size=20)
        result = minimize(free_energy, np.full(20, 0.05), args=(costs,), prox=prox.simplex())
        assert result.status is Status.CONVERGED
        assert result.value == pytest.approx(-np.logaddexp.reduce(-costs), rel=1e-5)


@pytest.mark.slow
def test_a_prox_need_not_be_convex():
    def two_largest(x, step):
        return jnp.where(jnp.abs(x) >= jnp.sort(jnp.abs(x))[-2], x, 0)

    for seed in range(10):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(30, 6)), rng.normal(size=30)
        result = minimize(squares, np.full(6, 1 / 6), data=(X, y), prox=two_largest)
        kept = np.flatnonzero(result.params)
        assert result.status is Status.CONVERGED
        np.testing.assert_allclose(result.params[kept], np.linalg.lstsq(X[:, kept], y)[0], atol=1e-3)


@pytest.mark.slow
def test_a_sweep_and_a_derivative_take_a_step_for_each_variable_too(x64):
    X, y, _ = table(0)
    runs = jaxgd.sweep(
        lambda w, shift: squares(w, (X, y + shift)), np.zeros(6), grid={"shift": [0.0, 1.0]}, prox=prox.l2_ball(1.0)
    )

    def least(radius):
        return minimize(squares, np.zeros(6), data=(X, y), prox=prox.l2_ball(radius), steps=3).value

    assert (runs.status == Status.CONVERGED).all()
    assert runs.value[0, 0] == pytest.approx(by_cvxpy(X, y, lambda x: (0, [cp.norm2(x) <= 1]))[0], rel=1e-6)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(least)))(1 + jnp.array([-1e-6, 0, 1e-6]))
    assert slopes[1] == pytest.approx(float(values[2] - values[0]) / 2e-6, rel=1e-4)


@pytest.mark.slow
def test_redundant_variables_are_no_reason_to_warn():
    X, y, _ = table(0)
    twice = np.column_stack([X, X]) / np.tile(X.std(0), 2)
    for each in (prox.simplex(3.0), prox.l1_ball(3.0), prox.halfspace(np.ones(12), -1)):
        assert minimize(squares, np.zeros(12), data=(twice, y), prox=each).status is Status.CONVERGED


def test_constraints_on_unix_times_have_a_solution():
    times = 1.7e9 + 60.0 * np.arange(5)
    x = prox.affine(np.array([np.ones(5), times]), [1, times[1]])(jnp.zeros(5))
    np.testing.assert_allclose(x, [0.4, 0.3, 0.2, 0.1, 0], atol=1e-5)


def test_a_bound_may_be_none():
    assert prox.box([0, None], [None, 1])(jnp.array([-5.0, -5.0])).tolist() == [0, -5]
    assert prox.box(None, (None, 1))(jnp.array([5.0, 5.0])).tolist() == [5, 1]
