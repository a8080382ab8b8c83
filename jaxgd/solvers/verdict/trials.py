"""The search for a lower value: along Newton's step, along negative curvature, and off a plateau."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._tree import where
from jaxgd.solvers.flattened import ActiveSet, Flattened, Point
from jaxgd.solvers.vectors import finite, random_signs

NEWTON_LENGTHS = (1 / 8, 1, 8)  # the curvature may grow or fade along the step
BEND_LENGTHS = (30, -30, 1e3, -1e3)  # far enough to gain a thousand times rounding, and a million
NEAR = 0.9  # of a variable on a plateau: there the value must be the same
SHRUNK = 4.0 ** -np.arange(1, 11)  # and from there in to a millionth, in steps too short to miss an exponential's fall
FACTORS = np.array([NEAR, *SHRUNK, *1 / SHRUNK])
MOST_GROUPS = 8  # Flat variables are tried one at a time, since one may be a factor of another's effect. More share.
ZEROS = -2  # the group of the variables at 0 that have no slope


class Directions(NamedTuple):
    newton: jax.Array
    bend: jax.Array  # of negative curvature, and so long that it gains as much as rounding
    is_flat: jax.Array  # for each variable, whether it seems to have no effect

    @property
    def groups(self) -> jax.Array:
        """For each flat variable, the group with which it is tried; -1 for the others."""
        return jnp.where(self.is_flat, (jnp.cumsum(self.is_flat, dtype=jnp.int32) - 1) % MOST_GROUPS, -1)


class Trials(NamedTuple):
    lowest: Point
    at_origin: jax.Array  # the value at x = 0,
    at_quarter: jax.Array  # and at x / 4, which rounds nothing
    near: jax.Array  # for each group of flat variables, the change of the value where they move a little,
    shrunk: jax.Array  # and its largest where they shrink far
    evaluations: jax.Array


def search(flattened: Flattened, point: Point, active: ActiveSet, directions: Directions) -> Trials:
    """One loop takes all the trials, so that the objective compiles once."""
    # A variable at 0 has no length to scale, and a product of several has no derivatives there. So all move at once.
    is_idle_zero = active.free & (point.x == 0) & (point.grad == 0)

    # Each row has a group, and the factors of its variables, of the others, of Newton's step and of the bend.
    always = [
        (0, 0, 0, 0, 0),
        (0, 1 / 4, 1 / 4, 0, 0),
        *((0, 1, 1, length, 0) for length in NEWTON_LENGTHS),
        *((0, 1, 1, 0, length) for length in BEND_LENGTHS),
    ]
    off_zero = [(ZEROS, factor, 1, 0, 0) for factor in FACTORS]
    off_plateau = [(group, factor, 1, 0, 0) for group in range(MOST_GROUPS) for factor in FACTORS]
    rows = jnp.asarray(np.array(always + off_zero + off_plateau), point.x.dtype)
    groups = jnp.where(is_idle_zero, ZEROS, directions.groups)
    count = len(always) + len(FACTORS) * (jnp.max(directions.groups) + 1 + jnp.any(groups != -1))

    def attempt(i: jax.Array, so_far: tuple[Point, jax.Array]) -> tuple[Point, jax.Array]:
        lowest, values = so_far
        group, of_group, of_others, of_newton, of_bend = rows[i]
        base = jnp.where(is_idle_zero & (group == ZEROS), random_signs(i, point.x), point.x)
        x = jnp.where(groups == group.astype(groups.dtype), of_group, of_others) * base
        new = flattened.point(
            active.clip(x + of_newton * finite(directions.newton) + of_bend * finite(directions.bend))
        )
        is_lower = (i > 1) & (new.value < lowest.value) & jnp.isfinite(new.value + jnp.sum(new.grad))
        return where(is_lower, new, lowest), values.at[i].set(new.value)

    lowest, values = jax.lax.fori_loop(jnp.int32(0), count, attempt, (point, jnp.full(len(rows), point.value)))
    changes = finite(jnp.abs(values[-len(off_plateau) :] - point.value)).reshape(MOST_GROUPS, -1)
    return Trials(lowest, values[0], values[1], changes[:, 0], jnp.max(changes[:, 1 : 1 + len(SHRUNK)], 1), count)
