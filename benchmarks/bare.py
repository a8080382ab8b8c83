"""Bare functions with nothing tuned: time to a gap of 1e-6, against jaxopt's accelerated methods and optax.lbfgs.

Each contestant gets the loosest tolerance, in steps of sqrt(10), that reaches the gap. All run in float64.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import both, once, race, table

with warnings.catch_warnings(action="ignore"):  # that it is no longer maintained
    import jaxopt

GAP, BUDGET = 1e-6, 50_000


def regression(n, d, seed):
    """Correlated features and a sparse truth."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    for j in range(1, d):
        X[:, j] = 0.8 * X[:, j - 1] + 0.6 * X[:, j]
    w = rng.standard_normal(d) * (rng.random(d) < 0.2)
    return jnp.asarray(X), jnp.asarray(X @ w + rng.standard_normal(n))


def squares(w, data):
    return jnp.mean((data[0] @ w - data[1]) ** 2) / 2


def lbfgs(f, x0, data, tol):
    tx, objective = optax.lbfgs(), lambda x: f(x, data)

    def step(carry):
        x, state = carry
        value, grad = optax.value_and_grad_from_state(objective)(x, state=state)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=objective)
        return x + updates, state

    def going(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < BUDGET) & (jnp.linalg.norm(grad) > tol))

    return jax.lax.while_loop(going, step, (x0, tx.init(x0)))[0]


def peers(kind, f):
    """Functions (x0, data, tol) -> x."""
    options = {"fun": f, "maxiter": BUDGET, "acceleration": True, "implicit_diff": False}
    if kind == "smooth":
        return {
            "jaxopt": lambda x0, data, tol: jaxopt.GradientDescent(tol=tol, **options).run(x0, data).params,
            "lbfgs": lambda x0, data, tol: lbfgs(f, x0, data, tol),
        }
    solver, extra, hyperparams = {
        "lasso": (jaxopt.ProximalGradient, {"prox": jaxopt.prox.prox_lasso}, 0.05),
        "nonnegative": (jaxopt.ProjectedGradient, {"projection": jaxopt.projection.projection_non_negative}, None),
        "simplex": (jaxopt.ProjectedGradient, {"projection": jaxopt.projection.projection_simplex}, 1.0),
    }[kind]
    return {"jaxopt": lambda x0, data, tol: solver(tol=tol, **options, **extra).run(x0, hyperparams, data).params}


def compare(kind, n, d):
    X, y = regression(n, d, seed=d)
    f, data = (models.logistic_loss, (X, jnp.sign(y))) if kind == "smooth" else (squares, (X, y))
    if kind == "simplex":
        data = X, X @ np.random.default_rng(0).dirichlet(np.full(d, 0.3)) + 0.01 * y
    proxes = {"lasso": jaxgd.prox.l1(0.05), "nonnegative": jaxgd.prox.nonnegative(), "simplex": jaxgd.prox.simplex()}
    prox, x0 = proxes.get(kind), jnp.full(d, 1 / d if kind == "simplex" else 0.0)

    def ours(x0, data, tol):
        return jaxgd.minimize(f, x0, args=(data,), prox=prox, tol=tol).params

    def value(x):
        return float(f(x, data) + jaxgd.prox.penalty(prox, x))

    solvers = {"jaxgd": ours, "jit": jax.jit(ours)} | {name: jax.jit(peer) for name, peer in peers(kind, f).items()}
    firsts = {name: once(lambda solve=solve: solve(x0, data, 1e-3))[0] for name, solve in solvers.items()}
    least = min(value(solve(x0, data, 1e-7)) for solve in solvers.values())
    calls = {}
    for name, solve in solvers.items():
        tol = next(tol for tol in np.logspace(-1, -8, 15).tolist() if value(solve(x0, data, tol)) - least <= GAP)
        calls[name] = lambda solve=solve, tol=tol: solve(x0, data, tol)
    times = {name: timing._replace(first=firsts[name]) for name, timing in race(calls).items()}
    ratios = {
        name: ", ".join(f"{t.warm / times[way].warm:.2g}x" for way in ("jaxgd", "jit")) for name, t in times.items()
    }
    beside = f"{both(times['lbfgs'])}: {ratios['lbfgs']}" if "lbfgs" in times else ""
    return [f"{kind}, {n} x {d}", *(both(times[name]) for name in ("jaxgd", "jit", "jaxopt")), ratios["jaxopt"], beside]


def main():
    with jax.enable_x64(True):
        kinds, shapes = ("lasso", "nonnegative", "simplex", "smooth"), ((300, 100), (2000, 500))
        rows = [compare(kind, *shape) for kind in kinds for shape in shapes]
    print(table(["To a gap of 1e-6", "`minimize`", "in `jit`", "jaxopt, jitted", "Ratios", "`optax.lbfgs`"], rows))


if __name__ == "__main__":
    main()
