"""The quadratic model of an objective with few variables, in the eigenvectors of its scaled Hessian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._tree import Scalar
from jaxgd.solvers.curvature import NewtonStep, hessian
from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.vectors import combine, finite, matmul, norm, project, ratio

BLURRED = 1000  # in eps of the largest: a smaller eigenvalue has under three digits, and is measured again
GRADIENT_ULPS = 2  # the rounding error of a scaled gradient, in ulps of sqrt|f|
FINEST = 4  # a refined eigenvalue is noise below (FINEST eps)^2


class Spectrum(NamedTuple):
    """F(x + scale * (vectors @ q)) is about F(x) + sum(slopes q + values q^2 / 2). Held variables have no slope."""

    scale: jax.Array
    vectors: jax.Array
    values: jax.Array
    slopes: jax.Array
    evaluations: jax.Array

    def move(self, q: jax.Array) -> jax.Array:
        return self.scale * project(self.vectors, q)

    def coordinates(self, move: jax.Array) -> jax.Array:
        return combine(move / self.scale, self.vectors)

    def along(self, slope: jax.Array) -> jax.Array:
        """A gradient's slope along each vector."""
        return combine(self.scale * slope, self.vectors)

    def decrease(self, q: jax.Array) -> jax.Array:
        return -jnp.sum(q * (self.slopes + self.values * q / 2))

    def curvatures(self, eps: float) -> jax.Array:
        """The eigenvalues' absolute values, with which Newton's step goes downhill."""
        return jnp.maximum(jnp.abs(self.values), (FINEST * eps) ** 2)


def decompose(
    flattened: Flattened, point: Point, active: ActiveSet, guess: jax.Array, longest: Scalar, height: Scalar
) -> Spectrum:
    """The model at `point`, in the scale 1 / sqrt|H_ii|, or `longest` where that is shorter.

    A variable without curvature gets the scale at which its slope gains `height`, and failing that keeps its `guess`.

    Forming a Hessian loses the eigenvalues below eps, as the normal equations do. Products with their eigenvectors
    still hold them, down to eps^2. So an ill-conditioned Hessian is formed again, in its own eigenvectors.
    """
    H = hessian(flattened, point, guess)

    def measure(old: Spectrum, is_blurred: jax.Array, is_first: jax.Array) -> Spectrum:
        rows = old.vectors.T * jnp.where(active.free, old.scale, 0)[None]
        matrix = matmul(finite(H.times_rows(rows)), rows.T)
        steepness = ratio((old.scale * active.slope) ** 2, 2 * height)
        diagonal = jnp.maximum(jnp.abs(jnp.diagonal(matrix)), finite(steepness))
        known = is_first & (diagonal > 0)
        stretch = jnp.where(known, jnp.minimum(jax.lax.rsqrt(jnp.where(known, diagonal, 1)), longest / old.scale), 1)
        held = jnp.where(active.free[:, None], 0, old.vectors)
        values, rotation = _eigh_among(is_blurred, stretch[:, None] * matrix * stretch[None] + matmul(held.T, held))
        evaluations = old.evaluations + H.cost * point.x.size
        return Spectrum(
            old.scale * stretch, matmul(old.vectors, rotation[:, ::-1]), values[::-1], old.slopes, evaluations
        )

    def improve(old: Spectrum, level: jax.Array) -> tuple[Spectrum, None]:
        is_blurred = jnp.abs(old.values) < level
        return jax.lax.cond(jnp.any(is_blurred), measure, lambda old, *_: old, old, is_blurred, level == 1), None

    levels = jnp.array([(BLURRED * flattened.eps) ** k for k in range(3)], point.x.dtype)
    spectrum, _ = jax.lax.scan(improve, unmeasured(guess), levels)
    return with_slopes(spectrum, point, active, flattened.eps)


def _eigh_among(is_blurred: jax.Array, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`eigh` of a matrix that is all but diagonal outside one block, to the precision of that block's own size.

    LAPACK would mix the large entries into the small. So a small rotation first uncouples the block, and leaves its
    Schur complement there.
    """
    matrix = (matrix + matrix.T) / 2
    diagonal = jnp.diagonal(matrix)
    turn = jnp.where(~is_blurred[:, None] & is_blurred[None], -ratio(matrix, diagonal[:, None]), 0)
    complement = matrix + matmul(matrix, turn)
    values, vectors = _eigh(jnp.where(is_blurred[:, None] & is_blurred[None], complement, jnp.diag(diagonal)))
    return values, vectors + matmul(turn - turn.T, vectors)


def unmeasured(scale: jax.Array) -> Spectrum:
    zeros = jnp.zeros_like(scale)
    return Spectrum(scale, jnp.eye(scale.size, dtype=scale.dtype), zeros, zeros, jnp.int32(0))


def with_slopes(spectrum: Spectrum, point: Point, active: ActiveSet, eps: float) -> Spectrum:
    """With the slopes at `point`. One that is mere rounding is left out, or it would drive a redundant variable."""
    slopes = spectrum.along(active.slope)
    noise = GRADIENT_ULPS * eps * jnp.sqrt(jnp.abs(point.value))
    is_flat = (jnp.abs(spectrum.values) < eps) & (jnp.abs(slopes) < noise)
    return spectrum._replace(slopes=jnp.where(is_flat, 0, slopes))


@jax.custom_jvp
def _eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`eigh`, with a derivative that stays finite where eigenvalues repeat."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = _eigh(*primals)
    change = matmul(vectors.T, matmul((tangents[0] + tangents[0].T) / 2, vectors))
    gaps = values[None] - values[:, None]
    distinct = jnp.abs(gaps) > jnp.finfo(values.dtype).eps ** 0.5 * jnp.abs(values[None])
    turn = change * ratio(1, jnp.where(distinct, gaps, 0))
    return (values, vectors), (jnp.diagonal(change), matmul(vectors, turn))


def newton_step(spectrum: Spectrum, x: jax.Array, eps: float) -> NewtonStep:
    """Newton's step, its gain, and the direction of the most negative curvature."""
    q = -spectrum.slopes / spectrum.curvatures(eps)
    lowest = spectrum.values[-1]
    bend = spectrum.scale * spectrum.vectors[:, -1] * jnp.where(lowest < 0, jax.lax.rsqrt(jnp.maximum(-lowest, eps)), 0)
    return NewtonStep(spectrum.move(q), -jnp.sum(spectrum.slopes * q) / 2, bend, norm(x / spectrum.scale))
