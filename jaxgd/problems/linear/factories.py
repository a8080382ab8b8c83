"""The functions that build linear models from a user's data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks
from jaxgd._internals import is_tracer
from jaxgd._tree import Scalar
from jaxgd.problems.linear import centring, conditioning, data, frames, labels, losses
from jaxgd.problems.linear.classifiers import LogisticRegression, SupportVectorMachine
from jaxgd.problems.linear.host import on_host
from jaxgd.problems.linear.loss_checks import check_loss
from jaxgd.problems.linear.matrix import Matrix
from jaxgd.problems.linear.model import LinearModel
from jaxgd.problems.linear.penalties import strength, with_penalties
from jaxgd.problems.linear.risk import Risk
from jaxgd.prox.base import standard_promotion


@standard_promotion
def least_squares(
    X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar = 0.0, intercept: bool = False, sample_weight: Any = None
) -> LinearModel:
    """Least squares, ridge, the lasso and the elastic net: the loss is (x w + b - y)^2 / 2.

    Args:
        X: rows of features: an array, nested lists, a data frame, or a SciPy or JAX sparse matrix.
        y: one number for each row.
        l2: the objective gains (l2 / 2) |w|^2. It is one number, or one for each feature.
        l1: the objective gains l1 |w|_1. It is one number, or one for each feature.
        intercept: whether to fit an unpenalised b, as the last row of the parameters.
        sample_weight: one weight >= 0 for each row. A weight of 2 counts as the row twice.

    >>> float(least_squares([[1, 0], [0, 1]], [1, 3])(jnp.array([1.0, 1.0])))
    1.0
    """
    table = _read(X, y, sample_weight)
    return LinearModel(**_fields(table, data.targets(y, table.X), losses.Square(), l2, l1, intercept))


@standard_promotion
def huber(
    X: Any,
    y: Any,
    delta: Scalar = 1.0,
    *,
    l2: Scalar = 0.0,
    l1: Scalar = 0.0,
    intercept: bool = False,
    sample_weight: Any = None,
) -> LinearModel:
    """Regression that outliers cannot drag far. The loss of a residual r = x w + b - y is

        r^2 / 2   if |r| <= delta,        delta (|r| - delta / 2)   otherwise.

    `delta` is in the units of y. The other arguments are those of `least_squares`.

    >>> float(huber([[1.0], [1.0]], [0.0, 11.0], delta=2.0)(jnp.array([1.0])))
    9.25
    """
    table = _read(X, y, sample_weight)
    _checks.positive("delta", delta)
    if np.ndim(delta):
        raise ValueError(f"delta must be one number; got shape {np.shape(delta)}")
    loss = losses.Huber(strength("delta", delta, table.X))
    return LinearModel(**_fields(table, data.targets(y, table.X), loss, l2, l1, intercept))


@standard_promotion
def poisson(
    X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar = 0.0, intercept: bool = False, sample_weight: Any = None
) -> LinearModel:
    """Poisson regression: the loss is exp(z) - y z at z = x w + b, and `predict` gives the mean count exp(z).

    `y` holds counts or rates, none below 0. The other arguments are those of `least_squares`.

    >>> poisson([[1.0], [2.0]], [1, 3]).predict(jnp.zeros(1), [[5.0]]).tolist()
    [1.0]
    """
    table = _read(X, y, sample_weight)
    counts = data.targets(y, table.X)
    if is_tracer(counts):
        counts = jnp.where(counts >= 0, counts, jnp.nan)
    else:
        data.check_each("y", counts, counts >= 0, "hold counts >= 0, with no negative one")
    return LinearModel(**_fields(table, counts, losses.Poisson(), l2, l1, intercept))


@standard_promotion
def logistic(
    X: Any,
    y: Any,
    *,
    l2: Scalar = 0.0,
    l1: Scalar = 0.0,
    intercept: bool = False,
    sample_weight: Any = None,
    classes: Any = None,
) -> LogisticRegression:
    """Logistic regression: log(1 + exp(-y (x w + b))) for two classes, and the softmax cross-entropy for more.

    `y` holds labels of any kind that can be sorted. `classes` lists them all, which is needed only if some are absent
    from `y`, or if `y` is traced and has more than two. A class with no rows has no best intercept, so such a fit can
    only stall. The other arguments are those of `least_squares`.

    >>> problem = logistic([[1.0], [-1.0]], ["yes", "no"], l2=0.1)
    >>> problem.predict(jnp.array([1.0]), [[2.0], [-3.0]]).tolist()
    ['yes', 'no']
    """
    table = _read(X, y, sample_weight)
    targets, found = labels.encode(y, table.X, table.weights, classes)
    if (count := _count(found)) == 2:
        fields = _fields(table, targets, losses.Logistic(), l2, l1, intercept)
    else:
        fields = _fields(table, targets, losses.Softmax(), l2, l1, intercept, outputs=count)
    return LogisticRegression(**fields, **_class_fields(found))


@standard_promotion
def hinge(
    X: Any, y: Any, *, l2: Scalar = 0.0, l1: Scalar = 0.0, intercept: bool = False, sample_weight: Any = None
) -> SupportVectorMachine:
    """The support vector machine for two classes: the loss is max(0, 1 - y (x w + b)). Arguments as in `logistic`."""
    table = _read(X, y, sample_weight)
    targets, found = labels.encode(y, table.X, table.weights, None)
    if (count := _count(found)) > 2:
        raise ValueError(f"y must hold two classes for hinge; got {count}. For more use logistic")
    return SupportVectorMachine(**_fields(table, targets, losses.Hinge(), l2, l1, intercept), **_class_fields(found))


@standard_promotion
def linear_model(
    loss: losses.Loss,
    X: Any,
    y: Any,
    *,
    l2: Scalar = 0.0,
    l1: Scalar = 0.0,
    intercept: bool = False,
    sample_weight: Any = None,
) -> LinearModel:
    """A linear model with a `Loss` of your own, which gets the numbers y as they are. See `least_squares` for the rest.

    >>> class Squares(losses.Loss):
    ...     smoothness = 2.0
    ...     def value(self, z, y): return (z[0] - y) ** 2
    ...     def conjugate(self, theta, y): return theta[0] ** 2 / 4 + theta[0] * y
    ...     def curvature(self, theta, y): return jnp.full_like(theta, 2)
    >>> float(linear_model(Squares(), [[1.0]], [3.0])(jnp.array([1.0])))
    4.0
    """
    if not isinstance(loss, losses.Loss):
        raise TypeError(f"loss must be an instance of a subclass of jaxgd.problems.Loss; got {loss!r}")
    table = _read(X, y, sample_weight)
    model = LinearModel(**_fields(table, data.targets(y, table.X), loss, l2, l1, intercept))
    check_loss(loss, model.risk.y)
    return model


class _Table(NamedTuple):
    """The features and the weights of the rows."""

    given: Any  # the user's X
    source: Any  # that as a plain dense or sparse matrix, in its own precision
    X: Matrix
    weights: jax.Array | None


def _read(X: Any, y: Any, sample_weight: Any) -> _Table:
    frames.check_same_order(X=X, y=y, sample_weight=sample_weight)
    source = data.source(X)
    matrix = data.matrix(source)
    return _Table(X, source, matrix, data.weights(sample_weight, matrix))


def _fields(
    table: _Table, targets: Any, loss: losses.Loss, l2: Scalar, l1: Scalar, intercept: bool, outputs: int = 1
) -> dict[str, Any]:
    """The fields of a `LinearModel`."""
    if intercept not in (False, True):
        raise TypeError(f"intercept must be True or False; got {intercept!r}")
    X = table.X
    y = data.beside(X, "y", targets)
    origin = None
    if intercept:
        X, y, origin = centring.centre(table.source, targets if loss.of_residual else None, X, y)
    sizes = data.column_sizes(X, table.weights, table.given)
    known_sizes = np.zeros(sizes.shape) if is_tracer(sizes) else on_host(sizes)
    self_certifying = conditioning.large_and_independent(table.source, known_sizes, intercept)
    risk = Risk(
        X=X,
        y=y,
        weights=table.weights,
        sizes=sizes,
        self_certifying=self_certifying,
        l2=0.0,
        l1=None,
        loss=loss,
        intercept=bool(intercept),
        outputs=outputs,
        penalises_all=False,
    )
    names = frames.column_names(table.given)
    risk = with_penalties(risk, names, l1=l1, l2=l2)
    unresolved = None
    if risk.penalises_all is False and y.dtype == np.float32:
        strengths = risk.l2 if risk.l1 is None else risk.l2 + risk.l1
        unpenalised = np.flatnonzero(np.broadcast_to(strengths == 0, sizes.shape))
        unresolved = conditioning.unresolved_column(table.source, unpenalised, known_sizes, intercept)
    return {"risk": risk, "origin": origin, "names": names, "unresolved": unresolved}


def _count(classes: labels.Classes | jax.Array) -> int:
    return len(classes.labels if isinstance(classes, labels.Classes) else classes)


def _class_fields(classes: labels.Classes | jax.Array) -> dict[str, Any]:
    """The further fields of a `Classifier`."""
    if isinstance(classes, labels.Classes):
        return {"known": classes, "traced": None}
    return {"known": None, "traced": classes}
