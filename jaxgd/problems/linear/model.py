"""A linear model as a `Problem`: its `Risk`, in the user's parameters, labels and column names."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import Scalar, Tree, held_constant, static
from jaxgd.problems.base import Problem
from jaxgd.problems.linear import batches, centring, certificate, constants, data, frames, intercept
from jaxgd.problems.linear.host import on_host
from jaxgd.problems.linear.matrix import Matrix
from jaxgd.problems.linear.penalties import with_penalties
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.prox import ElasticNet, ProxFn
from jaxgd.prox.base import standard_promotion


class LinearModel(Problem):
    """F(params) = weighted mean_i loss(x_i w + b, y_i) + (l2 / 2) |w|^2 + l1 |w|_1.

    `params` has shape (d,) or (d, classes), with the intercept b as one more row.
    """

    risk: Risk  # on the centred data
    origin: centring.Origin | None  # None where nothing needed centring
    names: frames.Names = static()
    unresolved: int | None = static()  # an unpenalised column that float32 cannot tell from a combination of others

    def __repr__(self) -> str:
        terms = f"l2={self.l2}, l1={0.0 if self.l1 is None else self.l1}, intercept={self.intercept}"
        return f"{type(self).__name__}({type(self.risk.loss).__name__} loss, X of shape {self.X.shape}, {terms})"

    # The data and the parameters

    @property
    def X(self) -> Matrix:
        return (self.origin or self.risk).X

    @property
    def y(self) -> jax.Array:
        return (self.origin or self.risk).y

    @property
    def rows(self) -> Tree:
        return self.X.rows, self.y, self.risk.weights

    @property
    def uncentred(self) -> Risk:
        """The risk on the data as it was given, with bounds for the sizes of its columns."""
        if self.origin is None:
            return self.risk
        return self.risk.replace(X=self.X, y=self.y, sizes=self.risk.sizes + jnp.abs(self.origin.features))

    @property
    def intercept(self) -> bool:
        return self.risk.intercept

    @property
    def outputs(self) -> int:
        """The margins of a row: one for each class if there are over two, else one."""
        return self.risk.outputs

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameters."""
        return (self.risk.width,) if self.risk.outputs == 1 else (self.risk.width, self.risk.outputs)

    @property
    def x0(self) -> jax.Array:
        return jax.device_put(np.zeros(self.shape, self.y.dtype))

    def unpack(self, params: jax.Array) -> jax.Array:
        """`params` as the w of `risk`."""
        w = self._by_output(params)
        return w if self.origin is None else self.origin.centred(w)

    def pack(self, w: jax.Array) -> jax.Array:
        """A w of `risk` as `params`."""
        return self._by_feature(w if self.origin is None else self.origin.uncentred(w))

    def pack_gradient(self, g: jax.Array) -> jax.Array:
        """A gradient in the w of `risk`, as one in `params`."""
        if self.origin is not None:
            g = g + self.risk.extended(self.origin.features, 0) * g[:, -1:]
        return self._by_feature(g)

    def _by_output(self, params: jax.Array) -> jax.Array:
        params = jnp.asarray(params)
        if params.shape != self.shape:
            raise ValueError(f"params must have the shape {self.shape} of this problem's x0; got {params.shape}")
        return params.astype(jnp.promote_types(params.dtype, self.y.dtype)).reshape(len(params), -1).T

    def _by_feature(self, w: jax.Array) -> jax.Array:
        return w.T.reshape(self.shape)

    # The penalties

    @property
    def l1(self) -> Scalar:
        return self.risk.l1

    @property
    def l2(self) -> Scalar:
        return self.risk.l2

    @property
    def keywords(self) -> tuple[str, ...]:
        return "l1", "l2"

    @property
    def penalty_names(self) -> tuple[str, ...]:
        return "l1", "l2"

    def with_keywords(self, **values: Any) -> Self:
        return self.replace(risk=with_penalties(self.risk, self.names, **values))

    @property
    def certified(self) -> Scalar:
        return self.risk.certified

    @property
    def prox(self) -> ProxFn | None:
        if self.l1 is None:
            return None
        strengths = self.l1
        if self.intercept:
            xp = np if isinstance(strengths, float | np.ndarray) else jnp  # every call of `minimize` asks
            strengths = xp.append(strengths * np.ones(self.X.shape[1], self.y.dtype), np.zeros(1, self.y.dtype))
        return ElasticNet(strengths[:, None] if np.ndim(strengths) and self.risk.outputs > 1 else strengths, 0.0)

    def adapt_prox(self, prox: ProxFn) -> ProxFn:
        if not self.intercept:
            return prox
        return intercept.sparing(prox, jax.ShapeDtypeStruct(self.shape, self.y.dtype))

    # The objective

    @standard_promotion
    def __call__(self, params: jax.Array) -> jax.Array:
        w = self.unpack(params)
        return self.risk.value(w, self.risk.margins(w))

    @standard_promotion
    def smooth(self, params: jax.Array, batch: Tree = None) -> jax.Array:
        if batch is None:
            return batches.smooth(self.risk, self.unpack(params))
        return batches.smooth(batches.on_rows(self.uncentred, batch), self._by_output(params))

    @standard_promotion
    def value_and_grad(self, params: jax.Array, batch: Tree = None) -> tuple[jax.Array, jax.Array]:
        if batch is not None or not (rows := batches.tile_rows(self.risk)):
            return jax.value_and_grad(self.smooth)(params, batch)
        value, grad = batches.in_tiles(self.risk, self.unpack(params), rows)
        return value, self.pack_gradient(grad)

    @standard_promotion
    def evaluate(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        w = self.unpack(params)
        at = self.risk.point(w, self.risk.margins(w))
        loss = self.risk.mean_loss(at.z)
        smooth = loss + jnp.sum(self.risk.l2_terms(w))
        value = loss + jnp.sum(self.risk.penalty_terms(w))
        grad = self.pack_gradient(self.risk.gradient(at))
        risk, at, value = held_constant((self.risk, at, value))
        gap = certificate.duality_gap(risk, self._dual_point(risk, at), value)
        return smooth, grad, gap + certificate.allowance(risk, at.w, at.z)

    @staticmethod
    def _dual_point(risk: Risk, at: Point) -> Point:
        """The point with slopes that can certify it, given the loss's own."""
        if not risk.intercept:
            return at
        theta = at.theta + risk.loss.hessian_product(at.theta, risk.y, certificate.intercept_step(risk, at.theta))
        return at._replace(theta=theta, v=risk.correlations(theta))

    # The constants

    @property
    @standard_promotion
    def L(self) -> Scalar:
        """A Lipschitz constant of the gradient of `smooth`: the tight one, rounded up."""
        self._check_smooth("L")
        return constants.smoothness(self.uncentred)

    @property
    @standard_promotion
    def L_max(self) -> Scalar:
        """The largest L of `smooth` on a batch of one row."""
        self._check_smooth("L_max")
        return constants.row_smoothness(self.uncentred)

    def _check_smooth(self, constant: str) -> None:
        if self.risk.loss.smoothness == np.inf:
            name = type(self.risk.loss).__name__
            raise AttributeError(f"the {name} loss has no bound on its curvature, so the problem has no {constant}")

    @property
    @standard_promotion
    def mu(self) -> Scalar:
        """A constant of strong convexity of `smooth`. With an intercept it is 0, except for least squares."""
        return constants.strong_convexity(self.uncentred)

    @property
    @standard_promotion
    def R(self) -> Scalar:
        """A bound on the distance from `x0` to a minimiser; inf where none is known."""
        return constants.radius(self.uncentred)

    @property
    @standard_promotion
    def G(self) -> Scalar:
        """A bound on the subgradients of F: everywhere if F is Lipschitz, and else within `R` of `x0`."""
        return constants.gradient_bound(self.uncentred)

    # Cross-validation

    @standard_promotion
    def with_rows(self, mask: np.ndarray) -> Self:
        before = 1.0 if self.risk.weights is None else on_host(self.risk.weights)
        weights = data.weights(before * mask, self.risk.X)
        return self.replace(risk=self.risk.replace(weights=weights, sizes=data.root_mean_squares(self.risk.X, weights)))

    @standard_promotion
    def loss_term(self, params: jax.Array) -> jax.Array:
        return self.risk.mean_loss(self.risk.margins(self.unpack(params)))

    def table(self, mask: np.ndarray) -> tuple[Any, Any]:
        return self.X.subset(mask), jnp.asarray(self._given_targets()[mask])

    def _given_targets(self) -> np.ndarray:
        return on_host(self.y)

    # Prediction

    @standard_promotion
    def predict(self, params: jax.Array, X: Any) -> Any:
        """The fitted targets for the rows of X. The columns of a data frame are matched by name."""
        return self.risk.loss.prediction(self._margins_of(params, X)[0])

    def _margins_of(self, params: jax.Array, X: Any) -> jax.Array:
        X = frames.in_order(X, self.names)
        source = data.source(X)
        if source.shape[1] != self.X.shape[1]:
            raise ValueError(f"X must have the {self.X.shape[1]} features of the problem; got shape {source.shape}")
        if self.origin is None or not centring.can_centre(source, self.origin.features):
            return _checked_margins(self.risk, data.matrix(source), X, self._by_output(params))
        rows = centring.centred_matrix(source, self.origin.features)
        return _checked_margins(self.risk, rows, X, self.unpack(params)) + self.origin.target


def _checked_margins(risk: Risk, rows: Matrix, given: Any, w: jax.Array) -> jax.Array:
    data.column_sizes(rows, None, given)
    return risk.replace(X=rows).margins(w)
