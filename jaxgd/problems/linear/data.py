"""From numbers as users hold them to the arrays of a linear model, and refusal of what cannot be right."""

import math
import sys
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd.problems.linear import sparse
from jaxgd.problems.linear.arithmetic import everywhere
from jaxgd.problems.linear.host import aligned, copy_and_underflow, on_host
from jaxgd.problems.linear.matrix import Dense, Matrix

USE_X64 = 'pass float64 data after jax.config.update("jax_enable_x64", True)'


# X


def source(X: Any) -> Any:
    """X as an array, as SciPy's compressed rows, or as a traced BCOO matrix."""
    if hasattr(X, "columns") and hasattr(X, "sparse") and all(dtype.fill_value == 0 for dtype in X.dtypes):
        X = X.sparse.to_coo()  # a pandas frame whose columns are all sparse
    if is_instance(X, "jax.experimental.sparse", "BCSR"):
        X = X.to_bcoo()
    is_bcoo = is_instance(X, "jax.experimental.sparse", "BCOO")
    is_scipy = is_instance(X, "scipy.sparse", "sparray", "spmatrix")
    if not is_bcoo and not is_scipy:
        X = numbers("X", X)
    if X.ndim != 2 or 0 in X.shape:
        hint = "; for one feature pass X.reshape(-1, 1)" if X.ndim == 1 and X.shape[0] else ""
        raise ValueError(f"X must have shape (rows, features), with at least one of each; got {X.shape}{hint}")
    if is_bcoo:
        return sparse.from_bcoo(X)
    return sparse.compressed_rows(X) if is_scipy else X


def matrix(X: Any) -> Matrix:
    """A `source` on the device. `column_sizes` checks its entries."""
    dtype = working_dtype(X.dtype)
    if sparse.is_compressed(X):
        values = np.empty(X.data.shape, dtype)
        if copy_and_underflow(values, numbers("X", X.data)):
            _check_not_lost("X", abs(X).max(0).toarray().ravel(), dtype)
        return sparse.in_pieces(type(X)((values, X.indices, X.indptr), X.shape))
    if hasattr(X, "indices"):
        return sparse.traced_in_pieces(X, dtype)
    return Dense(_to_device("X", X, dtype), _is_sharded(X))


def _is_sharded(X: Any) -> bool:
    if is_tracer(X):
        return jax.typeof(X).sharding.mesh.size > 1
    return isinstance(X, jax.Array) and len(X.sharding.device_set) > 1


@jax.jit
def root_mean_squares(X: Matrix, weights: jax.Array | None) -> jax.Array:
    """Of each column."""
    weights = jnp.ones(X.shape[0], X.values.dtype) if weights is None else weights
    return jax.lax.stop_gradient(jnp.sqrt(X.squares(weights) / X.shape[0]))


def column_sizes(X: Matrix, weights: jax.Array | None, given: Any) -> jax.Array:
    """The root mean square of each column. The same pass finds out whether `given`, the user's X, is finite."""
    sizes = root_mean_squares(X, weights)
    if is_tracer(sizes) or np.isfinite(on_host(sizes)).all():
        return sizes
    entries = source(given)
    index: tuple[Any, ...]
    if sparse.is_compressed(entries):
        (place,), entry = _worst(entries.data)
        index = (np.searchsorted(entries.indptr, place, "right") - 1, entries.indices[place])
    else:
        index, entry = _worst(entries)
    _refuse_entry("X", _place("X", index, given), entry, sizes.dtype)


# One number for each row


def targets(y: Any, X: Matrix) -> Any:
    """y as a finite vector in its own precision, on the host unless it is traced."""
    y = per_row("y", numbers("y", y), X.shape[0])
    check_finite("y", y, X.values.dtype)
    return y


def weights(sample_weight: Any, X: Matrix) -> jax.Array | None:
    """The weights of the rows, scaled to a mean of 1."""
    if sample_weight is None:
        return None
    name = "sample_weight"
    array = per_row(name, numbers(name, sample_weight), X.shape[0])
    if not is_tracer(array):
        array = array.astype(float)
        check_each(name, array, (array >= 0) & (array < np.inf), "be finite and >= 0")
        if not array.any():
            raise ValueError(f"{name} must be positive for at least one row; got all zeros")
        array = array / array.max()  # or the mean could overflow
    return beside(X, name, array / array.mean())


def per_row(name: str, array: Any, rows: int) -> Any:
    """A vector with one entry for each row, on the host unless it is traced."""
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have shape ({rows},), one entry for each row of X; got {array.shape}")
    return (array if is_tracer(array) else on_host(array)).reshape(rows)


def beside(X: Matrix, name: str, array: Any) -> jax.Array:
    """A vector of the rows, in the dtype of X and on the same devices."""
    if X.sharded and not is_tracer(X.values) and not is_tracer(array):
        sharding = X.values.sharding
        array = np.asarray(array, X.values.dtype)
        if isinstance(sharding, jax.NamedSharding):
            sharding = sharding.update(spec=jax.P(*sharding.spec[:1]))
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
    return _to_device(name, array, X.values.dtype)


# Any array


def is_instance(value: Any, module: str, *names: str) -> bool:
    """`isinstance` that imports nothing: nobody holds an object of a module that is not loaded."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def as_array(name: str, value: Any) -> Any:
    """`value` as a JAX array if it is one or holds tracers, else as a NumPy array."""
    if isinstance(value, jax.Array):
        return value
    if np.ma.is_masked(value):
        raise ValueError(f"{name} must have no missing values; {_place(name, np.argwhere(value.mask)[0])} is masked")
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array; got rows of different lengths") from None


def numbers(name: str, value: Any) -> Any:
    """`value` as an array of real numbers, of any dtype."""
    array = as_array(name, value)
    if array.dtype.kind in "OSUT" and array.ndim:
        return _parsed(name, array, value)
    if not (array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating)):
        got = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be an array of real numbers; got {got}")
    return array


def _parsed(name: str, array: np.ndarray, given: Any) -> np.ndarray:
    """Objects or text as floats."""
    try:
        return array.astype(float)
    except TypeError, ValueError:
        for index, entry in np.ndenumerate(array.astype(object)):
            try:
                float(entry)
            except TypeError, ValueError:
                raise TypeError(f"{name} must hold numbers; {_place(name, index, given)} is {entry!r}") from None
        raise


def working_dtype(dtype: Any) -> np.dtype:
    """Floats keep their precision, within what JAX is set to and float32 at least."""
    narrow = np.dtype(dtype).itemsize <= 4 and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype("float32") if narrow else jax.dtypes.canonicalize_dtype(float)


def _to_device(name: str, array: Any, dtype: np.dtype) -> jax.Array:
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype and not jax.typeof(array).weak_type else array.astype(dtype)
    copy = aligned(array.shape, dtype, np.empty)
    if copy_and_underflow(copy, array):
        _check_not_lost(name, np.maximum(array.max(0), -array.min(0)), dtype)
    return jax.device_put(copy)


# Refusals


def check_each(name: str, array: np.ndarray, holds: np.ndarray, requirement: str) -> None:
    """Refuse the first entry of a vector where `holds` is false."""
    if not holds.all():
        first = np.argmin(holds)
        raise ValueError(f"{name} must {requirement}; {name}[{first}] is {array[first]}")


def check_finite(name: str, array: Any, dtype: np.dtype) -> None:
    """Refuse a vector unless `dtype` can hold the sum of its squares."""
    limit = math.sqrt(float(np.finfo(dtype).max) / len(array))
    if not is_tracer(array) and not max(float(array.max()), -float(array.min())) < limit:
        index, entry = _worst(array)
        _refuse_entry(name, _place(name, index), entry, dtype)


def _check_not_lost(name: str, sizes: np.ndarray, dtype: np.dtype) -> None:
    """A tiny entry may round to 0, but not the largest of its column."""
    lost = np.flatnonzero((sizes > 0) & (sizes < np.finfo(dtype).tiny))
    if lost.size:
        where = f"column {lost[0]} of {name}" if np.ndim(sizes) else name
        size = np.ravel(sizes)[lost[0]]
        raise ValueError(f"{where} is at most {size:.3g} in size, which {dtype} cannot hold: rescale it, or {USE_X64}")


def _refuse_entry(name: str, place: str, entry: Any, dtype: np.dtype) -> NoReturn:
    if not np.isfinite(entry):
        raise ValueError(f"{name} must be finite; {place} is {entry}")
    raise ValueError(
        f"{place} is {entry:.3g}, too large for {dtype}, in which squares are summed: rescale it, or {USE_X64}"
    )


def _worst(array: Any) -> tuple[tuple[int, ...], float]:
    """The index and the value of the first entry that is not finite, or else of the largest."""
    xp = jnp if isinstance(array, jax.Array) else np
    size = xp.where(xp.isfinite(array), xp.abs(array), xp.inf)
    row = int(xp.argmax(size.reshape(len(size), -1).max(1)))
    entries = np.asarray(array.at[row].get(out_sharding=everywhere(array)) if xp is jnp else array[row], float)
    column = int(np.argmax(np.where(np.isfinite(entries), np.abs(entries), np.inf)))
    return (row, column)[: array.ndim], np.ravel(entries)[column]


def _place(name: str, index: Any, given: Any = None) -> str:
    """The entry at `index`, with its column's name if `given` is a data frame."""
    column = f" (column {given.columns[index[1]]!r})" if hasattr(given, "columns") and len(index) == 2 else ""
    return f"{name}[{', '.join(str(int(i)) for i in index)}]{column}"
