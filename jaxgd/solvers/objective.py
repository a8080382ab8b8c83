"""One face for both kinds of objective: a bare function, and a `Problem`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._checks import same_shapes
from jaxgd._tree import Node, Scalar, Tree, is_none, like, load_keys, static, store_keys
from jaxgd.problems import Problem
from jaxgd.solvers.base import Batch
from jaxgd.solvers.pieces import mean_over_pieces
from jaxgd.tracing.functions import pick


class View(Node):
    """How the solver's parameters, floating arrays of float32 at least, map back to the tree that the user gave."""

    dtypes: tuple[Any, ...] = static()  # for each leaf, its own dtype; None for a leaf that is no parameter
    others: tuple[Any, ...]  # the leaves that are no parameters, in order

    def __call__(self, params: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(params, is_leaf=is_none)
        others = iter(self.others)

        def restored(leaf: Any, dtype: Any) -> Any:
            if dtype is None:
                return next(others)
            return leaf if leaf.dtype == dtype else leaf.astype(dtype)

        return structure.unflatten(map(restored, leaves, self.dtypes, strict=False))


class Outputs(NamedTuple):
    """What the user's function returned."""

    value: jax.Array
    model_state: Tree
    metrics: dict[str, Tree]


class Objective(Node):
    """f(params, [batch,] *args, **keywords), or a `Problem`. Gradients point uphill, complex ones too."""

    f: Callable[..., Any]
    args: tuple[Any, ...]
    view: View
    takes_key: bool = static(default=False)
    has_aux: bool = static(default=False)
    has_model_state: bool = static(default=False)
    rows: int | None = static(default=None)  # of the table that batches are drawn from
    batch_size: int | None = static(default=None)  # of the first step
    piece_rows: int | None = static(default=None)  # the most rows that are evaluated at once, outside a step
    interleaves: bool = static(default=True)  # whether a piece takes every kth row, or rows that lie together
    settings: dict[str, Any] | None = None  # a lane's mapped numbers
    model_state: Tree = None
    reporting: Batch = Batch()
    training: Batch = Batch()

    @property
    def problem(self) -> Problem | None:
        return self.f if isinstance(self.f, Problem) else None

    @property
    def certified(self) -> Scalar:
        """Whether `evaluate` proves a gap."""
        return self.problem is not None and self.problem.certified

    def is_problem_with(self, prox: Any) -> bool:
        """Whether this is a `Problem` to which the run adds no prox, so that what it knows of its minimiser holds."""
        return self.problem is not None and (prox is None or self.problem.prox is not None)

    def with_settings(self, settings: dict[str, Any]) -> Objective:
        """The objective of the lane with these numbers."""
        if self.problem is None:
            return self.replace(settings=settings)
        keywords = pick(settings, self.problem.keywords)
        return self.replace(settings=settings, f=self.problem.with_keywords(**keywords) if keywords else self.f)

    def for_batch(self) -> Objective:
        """The objective without its tables, for code that sees only one step's batch."""
        return self.replace(reporting=Batch(), training=Batch())

    def keywords(self) -> dict[str, Any]:
        """What any of the user's functions may ask for by name."""
        return (self.settings or {}) | {"model_state": load_keys(self.model_state)}

    def step_on(self, params: Tree, batch: Batch) -> tuple[Outputs, Tree]:
        """The outputs and the gradient on one step's batch."""
        if self.problem is not None:
            value, grad = self.value_and_grad(params, batch)
            return Outputs(value, None, {}), grad

        def value_and_outputs(params: Tree) -> tuple[jax.Array, Outputs]:
            outputs = self._call(params, batch)
            return outputs.value, outputs

        grad, outputs = jax.grad(value_and_outputs, has_aux=True)(params)
        return outputs, jax.tree.map(jnp.conj, grad)

    def smooth(self, params: Tree, batch: Batch) -> jax.Array:
        """The objective less its prox's penalty."""
        if self.problem is not None:
            return self.problem.smooth(params, batch.data)
        return self._mean(lambda piece: self._call(params, piece).value, batch)

    def whole(self, params: Tree) -> jax.Array:
        return self.smooth(params, self.reporting)

    def metrics(self, params: Tree) -> dict[str, Tree]:
        """What the objective says of itself on the reporting rows."""
        if not self.has_aux:
            return {}
        return self._mean(lambda piece: self._call(params, piece).metrics, self.reporting)

    def value_and_grad(self, params: Tree, batch: Batch | None = None) -> tuple[jax.Array, Tree]:
        """Of `smooth`; by default on the reporting rows."""
        batch = batch or self.reporting

        def on_piece(piece: Batch) -> tuple[jax.Array, Tree]:
            outputs, grad = self.step_on(params, piece)
            return outputs.value, grad

        if self.problem is None:
            return self._mean(on_piece, batch)
        value, grad = self.problem.value_and_grad(params, batch.data)
        return value, jax.tree.map(jnp.conj, grad)

    def evaluate(self, params: Tree) -> tuple[jax.Array, Tree, Scalar]:
        """The value and gradient of the smooth part on all the data, and the certified gap."""
        if self.problem is None:
            return *self.value_and_grad(params), jnp.inf
        value, grad, gap = self.problem.evaluate(params)
        return value, jax.tree.map(jnp.conj, grad), gap

    def _call(self, params: Tree, batch: Batch) -> Outputs:
        data = () if batch.data is None else (batch.data,)
        returned = self.f(self.view(params), *data, *self.args, key=batch.key, **self.keywords())
        outputs = read_outputs(returned, self.has_aux, load_keys(self.model_state))
        return outputs._replace(model_state=like(store_keys(outputs.model_state), self.model_state))

    def _mean(self, f: Callable[[Batch], Tree], batch: Batch) -> Tree:
        """f(batch). A table of over `piece_rows` is taken a piece at a time, and the pieces count by their rows."""
        if self.piece_rows is None or batch.data is None:
            return f(batch)
        return mean_over_pieces(
            lambda rows: f(batch._replace(data=rows)), batch.data, self.piece_rows, self.interleaves
        )


def read_outputs(returned: Any, has_aux: bool, model_state: Tree) -> Outputs:
    """Take apart what the objective returned, or say what it should have."""
    has_state = model_state is not None
    form = {
        (False, False): "one real floating scalar, such as a mean (for more, pass has_aux=True or model_state=)",
        (True, False): "(value, metrics) with has_aux=True: one real floating scalar and a dict",
        (False, True): "(value, model_state) with model_state=: one real floating scalar and the next state",
        (True, True): "(value, (model_state, metrics)) with model_state= and has_aux=True, with metrics in a dict",
    }[has_aux, has_state]

    def refusal() -> ValueError:
        return ValueError(f"objective must return {form}; got {_types(returned)}")

    def pair(both: Any) -> tuple[Any, Any]:
        if not isinstance(both, tuple | list) or len(both) != 2:
            raise refusal()
        return both[0], both[1]

    outputs = Outputs(returned, None, {})
    if has_aux and has_state:
        value, extra = pair(returned)
        outputs = Outputs(value, *pair(extra))
    elif has_aux:
        value, metrics = pair(returned)
        outputs = Outputs(value, None, metrics)
    elif has_state:
        outputs = Outputs(*pair(returned), {})

    value = outputs.value
    is_real = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
    if not (is_real or isinstance(value, float)) or jnp.ndim(value) or not isinstance(outputs.metrics, dict):
        raise refusal()
    if has_state and not same_shapes(jax.tree.map(jnp.asarray, outputs.model_state), model_state):
        raise ValueError(
            f"objective must return {form}. Its model_state must be like the one it was given, "
            f"{_types(model_state)}; got {_types(outputs.model_state)}"
        )
    for given, new in zip(jax.tree.leaves(model_state), jax.tree.leaves(outputs.model_state), strict=True):
        if jnp.issubdtype(jax.typeof(new).dtype, jnp.inexact) and not jnp.issubdtype(given.dtype, jnp.inexact):
            raise ValueError(
                f"objective made a float of an integer in model_state, which would be cut off: start it as 0.0, "
                f"not 0. It was given {_types(model_state)}, and returned {_types(outputs.model_state)}"
            )
    return outputs._replace(value=jnp.asarray(value))


def _types(tree: Tree) -> Any:
    return jax.tree.map(lambda x: jax.typeof(x).str_short(), tree)
