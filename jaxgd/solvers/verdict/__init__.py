"""Whether a point is a minimiser, as far as rounding can tell. The answer is the same in any units.

Each module imports only from the lines below its own:

    smooth, proximal       the verdict without a prox or with a separable one; with one that couples variables
    trials                 the search for a lower value
    model, noise           what the curvature predicts; what rounding explains
    base                   what they share
"""

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar, Tree
from jaxgd.prox import ProxFn
from jaxgd.solvers.flattened import Flattened, is_separable, ravel
from jaxgd.solvers.objective import Objective
from jaxgd.solvers.vectors import norm
from jaxgd.solvers.verdict import proximal, smooth
from jaxgd.solvers.verdict.base import HUGE, Known, Past, Verdict


def examine(
    objective: Objective,
    prox: ProxFn | None,
    params: Tree,
    past: Past,
    max_products: Scalar,
    known: Known | None = None,
) -> Verdict:
    """The verdict on `params`. `known` is what the solver already knows there."""
    separable = is_separable(prox, [leaf.dtype for leaf in jax.tree.leaves(params)])
    flattened = Flattened(objective, prox if separable else None, params)
    point = flattened.point(ravel(params)) if known is None else known.point
    if prox is None or separable:
        verdict = smooth.examine(flattened, point, past, max_products, known)
    else:
        verdict = proximal.examine(flattened, prox, point, past, max_products)
    huge = float(jnp.finfo(point.x.dtype).max) ** HUGE
    in_range = (jnp.abs(point.value) < huge) & (norm(point.x) < huge)
    return verdict._replace(at_minimum=verdict.at_minimum & in_range)
