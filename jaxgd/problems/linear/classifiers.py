"""Linear models whose targets stand for classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd._tree import static
from jaxgd.problems.linear import kink
from jaxgd.problems.linear.host import on_host
from jaxgd.problems.linear.labels import Classes
from jaxgd.problems.linear.model import LinearModel
from jaxgd.problems.linear.risk import Point, Risk
from jaxgd.prox.base import standard_promotion


class Classifier(LinearModel):
    """A linear model whose targets stand for classes."""

    known: Classes | None = static()
    traced: jax.Array | None  # the two labels, where y was a tracer

    @property
    def classes(self) -> Any:
        """The labels in sorted order, which is that of the columns of `params`. Of two, the later one is +1."""
        return self.traced if self.known is None else np.array(*self.known)

    @property
    def strata(self) -> np.ndarray:
        y = on_host(self.y)
        return (y > 0 if self.risk.outputs == 1 else y).astype(int)

    def _given_targets(self) -> np.ndarray:
        classes = np.array(self.classes.tolist())
        return classes[self.strata] if classes.dtype.kind in "biuf" else self.strata

    @standard_promotion
    def predict(self, params: jax.Array, X: Any) -> Any:
        """The likeliest label for each row of X. The columns of a data frame are matched by name."""
        z = self._margins_of(params, X)
        index = (z[0] > 0).astype(jnp.int32) if len(z) == 1 else jnp.argmax(z, 0)
        if is_tracer(index) or self.known is None or not index.is_fully_addressable:
            return jnp.choose(index, list(self.classes), mode="clip")
        return self.classes[np.asarray(index)]


class LogisticRegression(Classifier):
    """A classifier whose margins are log-odds."""

    @standard_promotion
    def predict_proba(self, params: jax.Array, X: Any) -> jax.Array:
        """The probability of each of the `classes`, of shape (rows, classes)."""
        z = self._margins_of(params, X)
        if len(z) == 1:
            return jax.nn.sigmoid(jnp.concatenate([-z, z])).T
        return jax.nn.softmax(z, 0).T


class SupportVectorMachine(Classifier):
    """A classifier with the hinge loss, whose kink needs slopes and derivatives of its own."""

    @staticmethod
    def _dual_point(risk: Risk, at: Point) -> Point:
        theta = kink.slopes(risk, at.w, at.z)
        return at._replace(theta=theta, v=risk.correlations(theta))

    @standard_promotion
    def stationarity(self, params: jax.Array) -> jax.Array:
        """The equation that gives the minimiser its derivative; the gradient will not do, since it jumps there."""
        return self._by_feature(kink.stationarity(self.risk, self.unpack(params)))
