"""Starts, data and optimizers as users really hold them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import jaxgd
from jaxgd import gd, minimize, nag, prox, sweep
from tests.drivers.common import DATA, W0, X, Y, bowl, squares


def by_hand(f, x, tx, steps, **extras):
    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(f)(x)
        offered = {"value": value, "grad": grad, "value_fn": f, "grad_fn": lambda x, _: jax.grad(f)(x)}
        updates, state = tx.update(grad, state, x, **{name: offered[name] for name in extras})
        return optax.apply_updates(x, updates), state

    state = tx.init(x)
    for _ in range(steps):
        x, state = step(x, state)
    return x, state


def whole(w):
    return squares(w, DATA)


def test_a_python_number_is_a_parameter_except_in_a_module():
    x0 = {"w": jnp.zeros(2), "bias": 0.0, "use_bias": True, "dropout": eqx.nn.Dropout(0.25)}
    found = minimize(lambda p: bowl(p["w"]) + bowl(p["bias"]) + p["dropout"].p, x0, gd(0.5), steps=1).params
    assert (found["bias"], found["use_bias"], found["dropout"].p) == (1, True, 0.25)


MASKED = np.ma.masked_greater(Y, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (X, MASKED)}, "data holds a masked array"),
        ({"data": None, "args": ((X, MASKED),)}, "args holds a masked array"),
        ({"data": lambda: iter([DATA, (X, MASKED)])}, "data holds a masked array"),
        ({"data": lambda: iter([(X, np.arange(200)), (X, np.full(200, 5 * 10**9))])}, "too large for int32"),
        ({"data": (BCOO.fromdense(X), Y), "batch_size": 8}, "sparse data"),
        ({"optimizer": optax.chain(nag(0.1, 0.9), optax.scale(0.0))}, "^jaxgd.*last link"),
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 2, 0.5)}, "^jaxgd cannot run"),
        ({"optimizer": optax.flatten(nag(0.1, 0.9)), "x0": [W0, W0], "objective": lambda w, _: bowl(w[0])}, "^jaxgd"),
        ({"optimizer": optax.named_chain(("a", gd(0.1, prox=prox.l1(1)))), "prox": prox.l1(2)}, "only one prox"),
        (
            {"optimizer": optax.inject_hyperparams(gd, static_args="prox")(0.1, prox=prox.l1(1)), "prox": prox.l1(2)},
            "only one prox",
        ),
    ],
)
def test_refusals(changes, message):
    arguments = {"objective": squares, "x0": W0, "optimizer": gd(0.1), "data": DATA, "steps": 5} | changes
    if callable(arguments["data"]):
        arguments["data"] = arguments["data"]()
    with pytest.raises(ValueError, match=message):
        minimize(**arguments)


def test_a_line_search_in_a_partition_and_a_swept_prox_beside_l1_are_refused():
    halves = optax.partition({"a": gd(jaxgd.backtracking()), "b": gd(0.1)}, {"u": "a", "v": "b"})
    with pytest.raises(ValueError, match=r"^jaxgd cannot run"):
        minimize(lambda p: bowl(p["u"]) + bowl(p["v"]), {"u": W0, "v": W0}, halves, steps=2)
    with pytest.raises(ValueError, match="only one prox"):
        lasso = jaxgd.problems.least_squares(X, Y, l1=0.1)
        sweep(lasso, None, lambda strength: gd(0.1, prox=prox.l1(strength)), {"strength": [0.1, 0.2]}, steps=2)


def test_a_sparse_matrix_serves_as_a_whole_and_keys_serve_as_rows():
    sparse = minimize(squares, W0, gd(0.1), data=(BCOO.fromdense(X), Y), steps=5)
    np.testing.assert_allclose(sparse.params, minimize(squares, W0, gd(0.1), data=DATA, steps=5).params, atol=1e-6)

    def f(x, keys):
        return -x * jax.vmap(jax.random.uniform)(keys).sum()

    keys = jax.random.split(jax.random.key(0), 6)
    wanted = pytest.approx(float(jax.vmap(jax.random.uniform)(keys).sum()))
    assert minimize(f, 0.0, gd(1), data=keys, batch_size=2, sampling="epochs", steps=3).params == wanted
    assert minimize(f, 0.0, gd(1), data=iter([keys[:3], keys[3:]]), steps=2).params == wanted


def test_schedule_free_ships_its_evaluation_point():
    tx = optax.contrib.schedule_free_adamw(0.1)
    x, state = by_hand(whole, W0, tx, 10)
    wanted = optax.contrib.schedule_free_eval_params(state, x)
    np.testing.assert_allclose(minimize(whole, W0, tx, steps=10).params, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("tx", "extras"),
    [
        (optax.MultiSteps(optax.polyak_sgd(), 2), ["value"]),
        (optax.MultiSteps(gd(jaxgd.backtracking()), 2), ["value", "grad", "value_fn"]),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), []),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True), ["grad_fn"]),
    ],
    ids=["polyak", "backtracking", "sam", "opaque sam"],
)
def test_wrappers_run_as_by_hand(tx, extras):
    wanted, _ = by_hand(whole, W0, tx, 6, **dict.fromkeys(extras))
    np.testing.assert_allclose(minimize(whole, W0, tx, steps=6).params, wanted, atol=1e-5)


@pytest.mark.parametrize("made_with", ["pure_callback", "custom_vjp"])
def test_a_prox_needs_no_derivative(made_with):
    clip = jax.custom_vjp(lambda x: jnp.clip(x, 0, 1))
    clip.defvjp(lambda x: (clip(x), None), lambda _, ct: (ct,))

    def on_unit_box(x, step):
        return clip(x) if made_with == "custom_vjp" else jax.pure_callback(lambda x: np.clip(x, 0, 1), x, x)

    result = minimize(bowl, np.zeros(2), gd(0.25), args=(np.array([3.0, 0.5]),), prox=on_unit_box, tol=1e-5)
    np.testing.assert_allclose(result.params, [1, 0.5], atol=1e-5)


def test_a_users_problem_with_complex_parameters():
    class Distance(jaxgd.Problem):
        x0 = 1 + 1j

        def smooth(self, params, batch=None):
            return jnp.abs(params - 2j) ** 2

    assert minimize(Distance(), None, gd(0.5), steps=1).params == pytest.approx(2j)


@pytest.mark.parametrize("tx", [optax.lbfgs(), optax.chain(nag(jaxgd.backtracking()))], ids=["lbfgs", "chained"])
@pytest.mark.slow
def test_derivative_through_a_line_search(tx):
    def solve(a, weights):
        return minimize(lambda x: weights @ (x - a) ** 2, np.zeros(30), tx, steps=20).params.sum()

    both = jax.jit(jax.value_and_grad(solve))
    assert both(1.0, jnp.ones(30))[1] == pytest.approx(30, rel=1e-4)  # it has arrived
    value, slope = both(1.0, jnp.geomspace(1e-4, 1, 30))
    assert value < 29.5 and slope == pytest.approx(float(value), rel=0.25)  # it has not, and scales nearly as a does


def test_evaluations_are_counted_and_lbfgs_repeats_none():
    calls = []

    def f(w):
        jax.debug.callback(lambda: calls.append(1))
        return whole(w)

    for tx in (gd(0.1), gd(jaxgd.backtracking(64.0)), optax.lbfgs()):
        calls.clear()
        result = minimize(f, W0, tx, steps=6)
        jax.effects_barrier()
        assert result.evaluations == len(calls) - len(result.history["step"])
    assert result.evaluations < 12


def test_a_result_goes_on_with_a_new_injected_step():
    first = minimize(lambda x: -x, 0.0, optax.inject_hyperparams(optax.sgd)(1.0), steps=2)
    assert minimize(lambda x: -x, first, optax.inject_hyperparams(optax.sgd)(0.25), steps=2).params == 2.5


def test_annotations_are_never_evaluated():
    def objective(x: OnlyForTypeCheckers, center: OnlyForTypeCheckers = 1.0):  # noqa: F821
        return (x - center) ** 2

    def factory(learning_rate: OnlyForTypeCheckers):  # noqa: F821
        return gd(learning_rate)

    assert minimize(objective, 0.0, gd(0.5), steps=1, score=objective).params == 1
    assert jaxgd.sweep(objective, 0.0, factory, {"learning_rate": [0.5], "center": [3.0]}, steps=1).params == 3
