"""From SciPy's and JAX's sparse matrices to `Sparse`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._internals import is_tracer
from jaxgd.problems.linear.host import aligned
from jaxgd.problems.linear.matrix import Sparse

LONG_PIECE = 8  # entries: one vector register's worth
SHORT_PIECE = 2  # for rows that would leave long pieces mostly padding


def is_compressed(X: Any) -> bool:
    return hasattr(X, "indptr")


def compressed_rows(X: Any) -> Any:
    """A SciPy matrix in compressed rows, without duplicates."""
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def from_bcoo(X: Any) -> Any:
    """A BCOO matrix in SciPy's compressed rows; or, if it is traced, with two sparse axes."""
    import scipy.sparse

    if X.n_sparse != 2:
        X = X.update_layout(n_batch=0, n_dense=0)
    if any(map(is_tracer, jax.tree.leaves(X))):
        return X
    index = np.asarray(X.indices)
    inside = (index < X.shape).all(1)  # BCOO pads with indices out of range
    values = np.asarray(X.data)[inside].astype(np.promote_types(X.dtype, "f"))
    return compressed_rows(scipy.sparse.coo_array((values, index[inside].T), X.shape))


def in_pieces(X: Any) -> Sparse:
    """From SciPy's compressed rows."""
    return _rows_in_pieces(X, flipped=_rows_in_pieces(X.tocsc().T, None))


def _rows_in_pieces(X: Any, flipped: Sparse | None) -> Sparse:
    counts = np.diff(X.indptr)
    rows = np.arange(len(counts), dtype=np.int32)
    length = LONG_PIECE if X.nnz >= LONG_PIECE * len(rows) else SHORT_PIECE
    pieces = np.maximum(-(-counts // length), rows == 0)  # even an empty matrix has a piece
    starts = np.concatenate([[0], np.cumsum(pieces)]).astype(np.int32)
    spare = _rounded_up(int(starts[-1]), digits=5) - int(starts[-1])
    owners = np.pad(np.repeat(rows, pieces), (0, spare), "edge")

    # Runs of entries and runs of padding take turns.
    runs = np.stack([counts, pieces * length - counts], 1).ravel()
    runs[-1] += spare * length
    filled = np.repeat(np.tile([True, False], len(rows)), runs).reshape(-1, length)
    values = aligned(filled.shape, X.dtype)
    values[filled] = X.data[: X.nnz]
    columns = aligned(filled.shape, np.dtype(np.int32))
    columns[filled] = X.indices[: X.nnz]

    arrays = jax.device_put({"values": values, "columns": columns, "owners": owners, "starts": starts})
    return Sparse(**arrays, flipped=flipped, shape=X.shape, longest=_rounded_up(int(pieces.max()), digits=2))


def _rounded_up(count: int, digits: int) -> int:
    """`count` with few binary digits, so that similar matrices share a compiled program."""
    return count + -count % (1 << max(count.bit_length() - digits, 0))


def traced_in_pieces(X: Any, dtype: np.dtype) -> Sparse:
    """From a traced BCOO matrix, in pieces of one entry."""
    X = X.sum_duplicates(nse=X.nse)  # it sorts by row, and leaves its padding out of range
    n, d = X.shape
    owners, columns = X.indices.T
    return Sparse(
        values=jnp.where(owners < n, X.data, 0).astype(dtype)[:, None],
        columns=jnp.minimum(columns, d - 1)[:, None],
        owners=jnp.minimum(owners, n - 1),
        starts=jnp.searchsorted(owners, jnp.arange(n + 1)),
        flipped=None,
        shape=(n, d),
        longest=min(d, X.nse),
    )
