"""Mirror descent on the simplex."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd import _checks
from jaxgd._tree import Tree, map_present, real_dtype, total
from jaxgd.optimizers.points import overlay
from jaxgd.optimizers.rule import Rule, ScalarOrSchedule, at, check_scalar, need_params, store, trainable, zeros
from jaxgd.prox import ProxFn, simplex


class MirrorState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # optax's name for t
    step_size: jax.Array  # the latest eta
    log_weights: Tree  # log x_t from t = 1 on, so a weight that has underflowed can come back

    def eval_params(self, params: Tree) -> Tree:
        return overlay(params, self.log_weights, lambda x, log_x: jnp.where(self.count == 0, x, jnp.exp(log_x)))

    def prox_step(self) -> jax.Array:
        return self.step_size


def check_weights(name: str, params: Tree) -> None:
    concrete = [x for x in jax.tree.leaves(trainable(params)) if not isinstance(x, jax.ShapeDtypeStruct)]
    _checks.require(name, concrete, lambda x: x > 0, "positive for mirror_descent, which never moves a weight from 0")


class Mirror(Rule):
    learning_rate: ScalarOrSchedule

    def init(self, params: Tree) -> MirrorState:
        check_weights("params", params)
        count = jnp.zeros((), jnp.int32)
        eta = at(self.learning_rate, count, real_dtype(trainable(params)))
        return MirrorState(count, eta, zeros(params))

    def update(self, updates: Tree, state: MirrorState, params: Tree = None, **_: Any) -> tuple[Tree, MirrorState]:
        need_params(params, updates, "mirror_descent")
        eta = at(self.learning_rate, state.count, state.step_size.dtype)

        def descend(g: jax.Array, x: jax.Array, log_x: jax.Array) -> jax.Array:
            return jnp.where(state.count == 0, jnp.log(jnp.asarray(x, log_x.dtype)), log_x) - eta * g

        z = map_present(descend, updates, params, state.log_weights)
        top = optax.tree.max(z)
        z = jax.tree.map(lambda z: z - top, z)
        log_sum = jnp.log(total(jax.tree.map(jnp.exp, z)))
        log_x = jax.tree.map(lambda z: z - log_sum, z)
        updates = map_present(
            lambda g, log_x, x: (jnp.exp(log_x) - x).astype(jnp.result_type(g)), updates, log_x, params
        )
        return updates, MirrorState(optax.safe_increment(state.count), eta, store(state.log_weights, log_x))

    def own_prox(self) -> ProxFn:
        return simplex()


def mirror_descent(learning_rate: ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Entropic mirror descent, or multiplicative weights, on the simplex that holds all the leaves together.

        x_{t+1} = x_t exp(-eta_t g_t) / sum(x_t exp(-eta_t g_t))

    The start must be positive, and `update` needs `params`.

    Args:
        learning_rate: eta, as a number or a schedule.

    >>> tx, x = mirror_descent(jnp.log(3)), jnp.array([0.5, 0.5])
    >>> print((x + tx.update(jnp.array([1.0, 0.0]), tx.init(x), x)[0]).round(2))
    [0.25 0.75]
    """
    check_scalar("learning_rate", learning_rate)
    return Mirror(learning_rate).transformation()
