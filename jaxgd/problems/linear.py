"""Linear models: weighted mean loss + (l2 / 2) |w|^2 + l1 |w|_1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Scalar, Tree, static
from jaxgd.problems import losses
from jaxgd.problems.base import Problem
from jaxgd.prox import ElasticNet, ProxFn


class LinearModel(Problem):
    X: Any
    y: jax.Array
    weights: Any
    l2: Scalar
    l1: Scalar
    loss: Any
    intercept: bool = static()
    classes: tuple = static()

    @property
    def x0(self) -> jax.Array:
        outputs = (len(self.classes),) if len(self.classes) > 2 else ()
        return jnp.zeros((self.X.shape[1] + self.intercept, *outputs), self.X.dtype)

    @property
    def penalised(self) -> jax.Array:
        return jnp.ones_like(self.x0).at[self.X.shape[1] :].set(0)

    @property
    def prox(self) -> ProxFn | None:
        return None if self.l1 is None else ElasticNet(self.l1 * self.penalised, 0.0)

    @property
    def rows(self) -> Tree:
        return self.X, self.y, self.weights

    @property
    def certified(self) -> Scalar:
        return (self.l2 > 0) & (not self.intercept)

    @property
    def keywords(self) -> tuple[str, ...]:
        return "l1", "l2"

    @property
    def L(self) -> jax.Array:
        X = jnp.pad(self.X, ((0, 0), (0, int(self.intercept))), constant_values=1)
        X = X if self.weights is None else X * jnp.sqrt(self.weights)[:, None]
        return self.loss.smoothness * jnp.linalg.norm(X, 2) ** 2 / len(X) + self.l2

    @property
    def mu(self) -> Scalar:
        return 0.0 if self.intercept else self.l2

    def smooth(self, params: jax.Array, batch: Tree = None) -> jax.Array:
        X, y, weights = self.rows if batch is None else batch
        w = params[: X.shape[1]]
        z = (X @ w + (params[-1] if self.intercept else 0)).T
        return jnp.mean(self.loss.value(z, y) * (1 if weights is None else weights)) + self.l2 / 2 * jnp.sum(w**2)

    def evaluate(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        value, grad = self.value_and_grad(params)
        least = grad
        if self.l1 is not None:
            least = jnp.where(params == 0, jnp.maximum(jnp.abs(grad) - self.l1, 0), grad + self.l1 * jnp.sign(params))
        return value, grad, jnp.where(self.certified, jnp.sum(least**2) / (2 * self.l2), jnp.inf)


def _model(loss: Any, X: Any, y: Any, l2: Scalar, l1: Scalar, intercept: bool, weights: Any) -> LinearModel:
    _checks.nonnegative("l2", l2)
    _checks.nonnegative("l1", l1)
    X, classes = jnp.asarray(X, float), ()
    if not isinstance(loss, losses.Square):
        labels, y = np.unique(y, return_inverse=True)
        classes = tuple(labels.tolist())
        loss, y = (losses.Softmax(), y) if len(classes) > 2 else (loss, 2 * y - 1)
    weights = None if weights is None else jnp.asarray(weights) / jnp.mean(jnp.asarray(weights))
    l1 = l1 if _checks.is_tracer(l1) or l1 else None
    return LinearModel(X, jnp.asarray(y, X.dtype), weights, l2, l1, loss, intercept, classes)


def least_squares(
    X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar = 0.0, intercept: bool = False, sample_weight: Any = None
) -> LinearModel:
    return _model(losses.Square(), X, y, l2, l1, intercept, sample_weight)


def logistic(
    X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar = 0.0, intercept: bool = False, sample_weight: Any = None
) -> LinearModel:
    return _model(losses.Logistic(), X, y, l2, l1, intercept, sample_weight)


def hinge(
    X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar = 0.0, intercept: bool = False, sample_weight: Any = None
) -> LinearModel:
    return _model(losses.Hinge(), X, y, l2, l1, intercept, sample_weight)
