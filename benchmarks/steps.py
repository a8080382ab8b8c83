"""The cost of a step: single-sample SGD, full-batch steps, and one bare update."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.linear_model import SGDClassifier

import jaxgd
from benchmarks import models
from benchmarks.timing import both, duration, race, table


def ratio(peer, ours):
    return f"{peer.warm / ours.warm:.2f}x"


def single_sample(n, d, passes):
    X, y = data = models.classification(n, d)
    host, steps, rate = (np.asarray(X), np.asarray(y)), n * passes, 0.1 / d
    problem = jaxgd.problems.logistic(X, y, l2=1e-3)
    scan = jax.jit(
        functools.partial(models.optax_minibatches, optax.sgd(rate), models.logistic_loss, steps=steps, batch_size=1)
    )
    peer = SGDClassifier(
        "log_loss", alpha=1e-3, fit_intercept=False, learning_rate="constant", eta0=rate, max_iter=passes, tol=None
    )
    options = {"batch_size": 1, "steps": steps}
    times = race(
        {
            "problem": lambda: jaxgd.minimize(problem, None, jaxgd.sgd(rate), **options).params,
            "function": lambda: (
                jaxgd.minimize(models.logistic_loss, jnp.zeros(d), jaxgd.sgd(rate), data=data, **options).params
            ),
            "sklearn": lambda: peer.fit(*host).coef_[0],
            "optax": lambda: scan(jnp.zeros(d), data, jax.random.key(0))[0],
        },
        rounds=3,
    )
    values = [float(problem(jnp.asarray(timing.answer))) for timing in times.values()]
    np.testing.assert_allclose(values, values[0], rtol=0.05)
    ours, function, *peers = times.values()
    ratios = [f"{ratio(peer, ours)}, {ratio(peer, function)}" for peer in peers]
    return [f"{n} x {d}", *(duration(timing.warm / steps) for timing in times.values()), *ratios]


def full_batch(n, d, steps, rule, dtype=np.float32):
    X, y = data = models.classification(n, d, dtype=dtype)
    problem, x0 = jaxgd.problems.logistic(X, y, l2=1e-3), jnp.zeros(d, dtype)
    ours, tx = {
        "gd": (jaxgd.gd(0.5), optax.sgd(0.5)),
        "heavy_ball": (jaxgd.heavy_ball(0.5, 0.5), optax.sgd(0.5, 0.5)),
        "nag": (jaxgd.nag(0.5, 0.5), optax.sgd(0.5, 0.5, nesterov=True)),
    }[rule]

    @jax.jit
    def scan(w, data):
        def step(carry, _):
            value, grad = jax.value_and_grad(models.logistic_loss)(carry[0], data)
            updates, state = tx.update(grad, carry[1])
            return (carry[0] + updates, state), value

        (w, _), values = jax.lax.scan(step, (w, tx.init(w)), length=steps)
        return w, values

    times = race(
        {
            "problem": lambda: jaxgd.minimize(problem, x0, ours, steps=steps).params,
            "function": lambda: jaxgd.minimize(models.logistic_loss, x0, ours, data=data, steps=steps).params,
            "optax": lambda: scan(x0, data)[0],
        },
        rounds=3,
    )
    ours, function, peer = times.values()
    # With Nesterov momentum, optax reports y where jaxgd reports x.
    np.testing.assert_allclose([problem(ours.answer), problem(function.answer)], problem(peer.answer), rtol=5e-3)
    speed = X.nbytes * steps / ours.warm
    name = f"`{rule}`, {n} x {d}, {np.dtype(dtype).name}, {steps} steps"
    return [name, *map(both, times.values()), ratio(peer, ours), ratio(peer, function)], speed


def bandwidth():
    """Bytes a second at which XLA reads an array far beyond the cache: the better of a sum and a product."""
    X = jnp.ones((500_000, 200))
    total, product = jax.jit(jnp.sum), jax.jit(lambda X: X @ X[0])
    return X.nbytes / min(t.warm for t in race({"sum": lambda: total(X), "product": lambda: product(X)}).values())


def bare_update(leaves):
    params = [jnp.ones(10**7 // leaves) for _ in range(leaves)]

    def contestant(tx):
        carry = [jax.tree.map(jnp.copy, params), tx.init(params)]

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(x, state, grads):
            updates, state = tx.update(grads, state, x)
            return optax.apply_updates(x, updates), state

        def call():
            carry[:] = step(*carry, params)
            return carry[0]

        return call, sum(x.nbytes for x in jax.tree.leaves(carry[1]))

    pairs = {
        "gd": (jaxgd.gd(0.1), optax.sgd(0.1)),
        "sgd": (jaxgd.sgd(0.1, 0.9), optax.sgd(0.1, 0.9)),
        "heavy_ball": (jaxgd.heavy_ball(0.1, 0.9), optax.sgd(0.1, 0.9)),
        "nag": (jaxgd.nag(0.1, 0.9), optax.sgd(0.1, 0.9, nesterov=True)),
    }
    for name, pair in pairs.items():
        (ours, our_bytes), (peer, peer_bytes) = map(contestant, pair)
        ours, peer = race({"ours": ours, "peer": peer}).values()
        yield [
            f"`{name}`, {leaves} x {10**7 // leaves:,}",
            both(ours),
            both(peer),
            ratio(peer, ours),
            f"{our_bytes - peer_bytes:+} bytes",
        ]


def single_samples():
    rows = [single_sample(*case) for case in ((20_000, 10, 20), (20_000, 100, 10), (5000, 784, 10))]
    print(
        table(
            [
                "Single-sample SGD, a step",
                "`Problem`",
                "Function",
                "`SGDClassifier`",
                "optax",
                "over scikit-learn",
                "over optax",
            ],
            rows,
        )
    )


def full_batches():
    found = [full_batch(569, 30, 2000, rule) for rule in ("gd", "heavy_ball", "nag")]
    found.append(full_batch(5000, 200, 300, "heavy_ball"))
    with jax.enable_x64(True):
        found.append(full_batch(5000, 200, 300, "heavy_ball", np.float64))
    found += [full_batch(n, d, 32, "nag") for n, d in ((300_000, 200), (1_500_000, 40), (3_000_000, 16))]
    print(table(["Full batch", "`Problem`", "Function", "optax", "`Problem`", "Function"], [row for row, _ in found]))
    most, speeds = bandwidth(), [speed for _, speed in found[-3:]]
    shares = ", ".join(f"{speed / 1e9:.0f} GB/s ({speed / most:.0%})" for speed in speeds)
    print(
        f"\nXLA reads memory at {most / 1e9:.0f} GB/s. Counting X once a step, the last three `Problem`s reach "
        f"{shares}."
    )


def bare_updates():
    rows = [*bare_update(1), *bare_update(200)]
    print(table(["One update of 1e7 parameters", "jaxgd", "`optax.sgd`", "Ratio", "State"], rows))


def main():
    for part in (single_samples, full_batches, bare_updates):
        part()
        print()


if __name__ == "__main__":
    main()
