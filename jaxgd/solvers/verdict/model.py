"""The quadratic model of an objective at the point that is being judged."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd.solvers import spectrum as spectra
from jaxgd.solvers.curvature import NewtonStep, equilibrate, hessian, newton_by_products
from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.spectrum import Spectrum
from jaxgd.solvers.vectors import finite, norm, project, random_signs, sums
from jaxgd.solvers.verdict.base import Known

MOST_FORMED = 64  # variables. Their Hessian takes about as many products as conjugate gradients would.
SHIFT = 4  # in eps: the rounding of a scaled Hessian. Added to it, a redundant variable leaves it positive definite.


class Model(NamedTuple):
    newton: NewtonStep
    spectrum: Spectrum | None  # None for many variables
    gross_size: jax.Array  # of the free variables, each by itself: the root of the sum of H_ii x_i^2
    net_size: jax.Array  # and together: sqrt(x'Hx), which is far less where their terms cancel
    evaluations: jax.Array


def build(
    flattened: Flattened, point: Point, active: ActiveSet, height: jax.Array, max_products: Scalar, known: Known | None
) -> Model:
    """`height` is a decrease that is large for the objective."""
    if known is not None and known.spectrum is not None:
        held = spectra.with_slopes(known.spectrum, point, active, flattened.eps)
        return _of_spectrum(held._replace(evaluations=jnp.int32(0)), point, active, flattened.eps)
    is_formed = point.x.size <= MOST_FORMED
    scale = jnp.ones_like(point.x) if known is None else known.scale
    balancing = jnp.int32(0)
    if known is None and not (is_formed and flattened.has_second_derivative):  # an exact Hessian shows its own scale
        scale, _, balancing = equilibrate(flattened, point, scale, height)
    if is_formed:
        spectrum = spectra.decompose(flattened, point, active, scale, jnp.inf, height)
        model = _of_spectrum(spectrum, point, active, flattened.eps)
    else:
        model = _by_products(flattened, point, active, scale, max_products)
    return model._replace(evaluations=model.evaluations + balancing)


def _of_spectrum(spectrum: Spectrum, point: Point, active: ActiveSet, eps: float) -> Model:
    x = jnp.where(active.free, point.x, 0)
    curvatures = jnp.abs(spectrum.values)
    diagonal = project(spectrum.vectors**2, curvatures)
    sizes = norm(jnp.sqrt(diagonal) * x / spectrum.scale), norm(jnp.sqrt(curvatures) * spectrum.coordinates(x))
    return Model(spectra.newton_step(spectrum, point.x, eps), spectrum, *sizes, spectrum.evaluations)


def _by_products(
    flattened: Flattened, point: Point, active: ActiveSet, scale: jax.Array, max_products: Scalar
) -> Model:
    eps = flattened.eps
    H = hessian(flattened, point, scale)
    u = point.x / scale
    size = norm(u)
    shift = SHIFT * (eps if flattened.has_second_derivative else eps**0.5)
    free_scale = jnp.where(active.free, scale, 0)

    def times(v: jax.Array) -> jax.Array:
        return free_scale * finite(H.times(free_scale * v))

    found = newton_by_products(
        times, free_scale * active.slope, active.free, point.value, size, shift, eps, max_products
    )
    newton = NewtonStep(free_scale * found.step, found.gain, free_scale * found.bend, size)
    scrambled = random_signs(0, u) * u  # whose terms do not cancel
    gross, net = jax.lax.map(lambda v: jnp.sqrt(jnp.abs(sums(v * times(v))[0])), jnp.stack([scrambled, u]))
    return Model(newton, None, gross, net, H.cost * (found.products + 2))
