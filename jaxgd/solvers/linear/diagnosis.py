"""Why a linear model's run missed its goal, in a sentence for the warning."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._user_code import jit
from jaxgd.problems.linear.host import on_host
from jaxgd.problems.linear.model import LinearModel
from jaxgd.prox.base import standard_promotion
from jaxgd.solvers.digits import CANCELLATION, too_few_digits
from jaxgd.solvers.linear import separation


@standard_promotion
def diagnose(model: LinearModel, params: jax.Array) -> str | None:
    """None where nothing in the model is to blame."""
    separated, cancellation, terms = map(on_host, _symptoms(model, params))
    if separated:
        return _no_minimiser(model)
    if model.unresolved is not None and not model.certified:
        return _too_few_digits(model, model.unresolved)
    if cancellation > CANCELLATION:
        return _too_few_digits(model, int(np.argmax(terms)))
    return None


@jit
def _symptoms(model: LinearModel, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether there is no minimiser; how far the terms of a margin cancel; and the size of each column's term."""
    risk = model.risk
    w = model.unpack(params)
    at = risk.point(w, risk.margins(w))
    separated = jnp.array(False)
    if risk.penalises_all is not True and risk.loss.levels_off:
        separated = separation.find(risk, at).is_proven
    terms = jnp.max(jnp.abs(w[:, : len(risk.sizes)]), 0) * model.uncentred.sizes
    (mean_square,) = risk.means(at.z**2)
    return separated, jnp.max(terms) / jnp.sqrt(jnp.max(mean_square)), terms


def _no_minimiser(model: LinearModel) -> str:
    is_classifier = model.strata is not None
    cause = "the classes are separable" if is_classifier else "the features single out rows whose targets are all 0"
    return (
        f"there is no minimiser, since {cause}, wholly or in part: the value keeps falling as the weights grow without "
        "bound. Add a penalty, such as a small l2"
    )


def _too_few_digits(model: LinearModel, column: int) -> str:
    name = repr(model.names[column]) if model.names else column
    cause = f"column {name} of X is nearly collinear with other columns or with a constant"
    return too_few_digits(cause, model.y.dtype)
