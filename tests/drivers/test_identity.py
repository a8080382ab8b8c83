"""A run is its numbers: change any one, and a second call computes afresh, and a checkpoint refuses with both."""

import re
import subprocess
import sys
from pathlib import Path

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd import minimize, problems, prox, schedules, sweep
from jaxgd.storage import changes
from tests.drivers.common import DATA, W0, X, Y, assert_same, compiles_nothing, squares
from tests.drivers.test_checkpoint import contents
from tests.drivers.test_subclasses import KNOBS, Ceiling, Shifted

STEPS = 12
TABLE = np.tile(X, (8, 1))  # large enough to count as data


def run(objective=squares, optimizer=None, **options):
    options = {"x0": W0, "data": DATA, "batch_size": 50, "steps": STEPS} | options
    return minimize(objective, optimizer=optimizer or jaxgd.gd(0.1), **options)


def holding(number, array, place):
    array = np.array(array)
    array.flat[place] = number
    return array


def reading_global(number, make):
    KNOBS["number"] = number
    return make()


def penalised(strength):
    return lambda w, batch: squares(w, batch) + jnp.sum(strength * w**2)


def clipped_gradient(limit):
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -limit, limit),))
    return lambda w, batch: squares(identity(w), batch)


def reading_table(table):
    return lambda w, batch: squares(w, batch) + jnp.mean((table @ w - 1) ** 2)


def in_factory(number):
    return lambda learning_rate: optax.sgd(learning_rate, momentum=number)


# For each place, the call with a number between 0 and 1 there.
PLACES = {
    "data": lambda n, **o: run(data=(holding(n, X, 13), Y), batch_size=None, **o),
    "args": lambda n, **o: run(lambda w, batch, a: penalised(a)(w, batch), args=(n,), **o),
    "x0": lambda n, **o: run(x0=holding(n, W0, 2), **o),
    "l2": lambda n, **o: minimize(problems.logistic(X, Y > 0, l2=n), steps=STEPS, **o),
    "l1 of one feature": lambda n, **o: minimize(problems.least_squares(X, Y, l1=holding(n, W0, 1)), steps=STEPS, **o),
    "delta": lambda n, **o: minimize(problems.huber(X, Y, n), steps=STEPS, **o),
    "a problem's target": lambda n, **o: minimize(problems.least_squares(X, holding(n, Y, 7)), steps=STEPS, **o),
    "loss subclass": lambda n, **o: reading_global(n, lambda: minimize(problems.linear_model(Shifted(), X, Y), **o)),
    "rule": lambda n, **o: run(optimizer=jaxgd.heavy_ball(0.1, n), **o),
    "rule in a chain": lambda n, **o: run(optimizer=optax.chain(optax.clip(9.0), jaxgd.gd(n)), **o),
    "optax": lambda n, **o: run(optimizer=optax.adam(0.1, eps=n), **o),
    "prox": lambda n, **o: run(prox=prox.l2_ball(n), **o),
    "prox function": lambda n, **o: run(prox=lambda w, step: jnp.minimum(w, n), **o),
    "prox subclass": lambda n, **o: reading_global(n, lambda: run(prox=Ceiling(), **o)),
    "schedule": lambda n, **o: run(optimizer=jaxgd.gd(schedules.inverse_sqrt(n)), **o),
    "optax schedule": lambda n, **o: run(optimizer=optax.sgd(optax.cosine_decay_schedule(n, 20)), **o),
    "literal": lambda n, **o: run(penalised(n), **o),
    "literal behind jit": lambda n, **o: run(jax.jit(penalised(n)), **o),
    "custom derivative": lambda n, **o: run(clipped_gradient(n), **o),
    "small captured array": lambda n, **o: run(penalised(holding(n, W0, 1)), **o),
    "large captured array": lambda n, **o: run(reading_table(holding(n, TABLE, 5001)), **o),
    "data function": lambda n, **o: run(
        data=lambda key: (jax.random.normal(key, (8, 4)), n * jnp.ones(8)), batch_size=None, **o
    ),
    "grid": lambda n, **o: sweep(squares, W0, jaxgd.gd, {"learning_rate": [0.1, n, 0.2]}, data=DATA, steps=STEPS, **o),
    "factory": lambda n, **o: sweep(
        squares, W0, in_factory(n), {"learning_rate": [0.1, 0.2]}, data=DATA, steps=STEPS, **o
    ),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_one_changed_number_is_another_run(place, tmp_path):
    call = PLACES[place]
    old, new = (
        np.random.default_rng(list(place.encode())).choice(np.arange(101, 900, 2), 2, replace=False) / 1000
    ).tolist()
    first = call(old, checkpoint=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=rf"another run.*{old}.*{new}"):
        call(new, checkpoint=tmp_path)
    assert contents(tmp_path) == before

    second = call(new)
    assert not np.array_equal(second.params, first.params)
    with jax.disable_jit(place not in ("l2", "l1 of one feature", "delta", "a problem's target", "loss subclass")):
        np.testing.assert_allclose(second.params, call(new).params, rtol=1e-3, atol=1e-5)
    with compiles_nothing():  # though each call makes its lambdas anew
        assert_same(call(old, checkpoint=tmp_path), first)


@pytest.mark.slow
def test_an_unchanged_call_resumes_in_a_new_process(tmp_path):
    code = (
        "import sys, tests.conftest; from tests.drivers.test_identity import PLACES\n"
        "for place, call in PLACES.items(): call(0.3, checkpoint=f'{sys.argv[1]}/{place}')"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True)
    before = contents(tmp_path)
    for place, call in PLACES.items():
        assert_same(call(0.3, checkpoint=tmp_path / place), jaxgd.load(tmp_path / place))
    assert contents(tmp_path) == before


def in_bfloat16(strength):
    return lambda w, batch: squares(w, batch) + jnp.sum(strength * w.astype(jnp.bfloat16) ** 2)


def warming_up(weight):
    def objective(w, batch, *, model_state):
        return squares(w, batch) + jnp.minimum(model_state / 100, 1) * weight * jnp.sum(w**2), model_state + 1

    return {"objective": objective, "model_state": 0.0}


def on_plateau(factor):
    return optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(factor, patience=50))


class Clipped(jaxgd.Problem):
    x0 = W0

    def smooth(self, params, batch=None):
        return squares(params, DATA)

    def value_and_grad(self, params, batch=None):
        value, grad = super().value_and_grad(params, batch)
        return value, jnp.minimum(grad, KNOBS["number"])


def repeated(count):
    return lambda w, batch: squares(w, batch) + 1e-12 * jax.lax.fori_loop(0, count, lambda _, x: x + 1, w[0])


# Numbers that no probe near the start can see.
UNSEEN = {
    "a tiny l2": (lambda n, **o: minimize(problems.logistic(X, Y > 0, l2=n), steps=3, **o), 1e-9, 3e-9),
    "bfloat16": (lambda n, **o: run(in_bfloat16(n), **o), 2**-14, 2**-13),
    "warm-up": (lambda n, **o: run(**warming_up(n), **o), 0.25, 0.75),
    "plateau": (lambda n, **o: run(optimizer=on_plateau(n), **o), 0.25, 0.75),
    "clipping": (lambda n, **o: run(optimizer=optax.chain(optax.clip(n), optax.sgd(0.1)), **o), 200, 500),
    "a problem's gradient": (lambda n, **o: reading_global(n, lambda: minimize(Clipped(), steps=3, **o)), 200, 500),
    "a slice's end": (lambda n, **o: run(lambda w, b: squares(w, b) + jax.nn.relu(w[:n] - 99).sum(), **o), 2, 3),
    "a loop's length": (lambda n, **o: run(repeated(n), **o), 3, 30),
    "a schedule's future": (lambda n, **o: run(optimizer=optax.sgd(lambda t: 0.1 * (t < n)), **o), 5000, 6000),
    "a score that decides": (
        lambda n, **o: run(score=lambda w: jnp.minimum(w[0], n), patience=9, record_every=2, **o),
        200,
        500,
    ),
}


@pytest.mark.parametrize("name", UNSEEN)
@pytest.mark.slow
def test_a_number_that_no_probe_sees_is_refused(name, tmp_path):
    call, old, new = UNSEEN[name]
    call(old, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="another run") as caught:
        call(new, checkpoint=tmp_path)
    shown = re.search(r"was ([-\de.]+), and is ([-\de.]+)", str(caught.value))
    np.testing.assert_allclose([abs(float(number)) for number in shown.groups()], [old, new], rtol=1e-5)


def test_a_large_leaf_of_the_start_hides_no_small_one(tmp_path):
    def call(small):
        x0 = np.ones(10**6, np.float32), np.full(3, small, np.float32)
        return minimize(lambda x: jnp.sum(x[0] ** 2), x0, jaxgd.gd(0.1), steps=1, checkpoint=tmp_path)

    call(0.0)
    with pytest.raises(ValueError, match="differs in its x0"):
        call(0.5)


def test_the_probes_give_the_objective_whole_batches(tmp_path):
    def hardest_pairs(w, batch):
        errors = ((batch[0] @ w - batch[1]) ** 2).reshape(-1, 100)
        return jax.lax.top_k(errors, 80)[0].mean()

    assert_same(run(hardest_pairs, batch_size=100, checkpoint=tmp_path), run(hardest_pairs, batch_size=100))


def beyond(w):
    """0 wherever a probe looks."""
    return jax.nn.relu(w - 99)


def with_term(term):
    return {"objective": lambda w, batch: squares(w, batch) + term(w)}


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("objective", with_term(lambda w: jnp.sum(beyond(w))), with_term(lambda w: jnp.max(beyond(w)))),
        ("objective", with_term(lambda w: jnp.sum(beyond(w) * w)), with_term(lambda w: jnp.sum(w) * beyond(w).sum())),
        ("objective", with_term(lambda w: 1e-9 * w[0]), with_term(lambda w: 1e-9 * w[0].astype(jnp.bfloat16))),
        ("objective", with_term(lambda w: 1e-9 * w[0] + 2e-9 * w[1]), with_term(lambda w: 1e-9 * w[1] + 2e-9 * w[0])),
        ("prox", {"prox": lambda w, step: w - beyond(w)}, {"prox": lambda w, step: w + beyond(w)}),
    ],
)
def test_other_operations_on_the_same_numbers_are_refused(part, old, new, tmp_path):
    run(**old, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=f"differs in its {part}"):
        run(**new, checkpoint=tmp_path)


def test_what_changes_no_value_is_the_same_run(tmp_path):
    weights = jnp.arange(4.0)

    def tidied(w, batch):
        jax.debug.callback(lambda _: None, w.mean())
        return jnp.sum(weights * jnp.abs(w)) + squares(w, batch)

    first = run(**with_term(lambda w: jnp.sum(weights * jnp.abs(w))), checkpoint=tmp_path)
    for wrap in (jax.checkpoint, equinox.filter_jit):
        assert_same(run(wrap(tidied), checkpoint=tmp_path), first)


@pytest.mark.parametrize("objective", [penalised(0.3), penalised(X[0]), reading_table(TABLE), clipped_gradient(0.3)])
@pytest.mark.slow
def test_a_jit_around_the_loss_changes_nothing(objective, tmp_path):
    for steps, wrap in enumerate([lambda f: f, jax.jit, lambda f: jax.jit(jax.jit(f))], 1):
        run(wrap(objective), steps=steps, checkpoint=jaxgd.Checkpoint(tmp_path, keep=None))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_1", "step_2", "step_3"]


def test_after_an_upgrade_the_probes_the_fields_and_the_digests_decide(tmp_path, monkeypatch):
    def call(literal=1e-12, table=TABLE, rate=0.1):
        return run(
            lambda w, batch: reading_table(table)(w, batch) + literal * w[0], jaxgd.gd(rate), checkpoint=tmp_path
        )

    first = call()
    monkeypatch.setattr(optax, "__version__", "99.0")
    assert_same(call(literal=2e-12), first)  # it might be a library's own
    for change in ({"literal": 0.5}, {"table": holding(TABLE[0, 0] + 1e-6, TABLE, 0)}, {"rate": 0.10000001}):
        with pytest.raises(ValueError, match="another run"):
            call(**change)


@pytest.mark.parametrize("shape", [(200_000,), (3, 70_000), (2, 300, 301), (70_000, 3)])
def test_one_changed_entry_of_a_large_array_is_found(shape):
    rng = np.random.default_rng(0)
    old = rng.normal(size=shape).astype(np.float32)
    place = rng.integers(old.size)
    new = np.asfortranarray(holding(7, old, place))
    change = changes.one_change(changes.summary(jnp.asarray(old)), changes.summary(new), new)
    assert change == (np.unravel_index(place, shape), old.flat[place], 7)
