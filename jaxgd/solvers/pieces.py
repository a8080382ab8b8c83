"""A mean over a table that is too large to evaluate at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._tree import Tree, take_rows, wide


def mean_over_pieces(f: Callable[[Tree], Tree], table: Tree, most_rows: int, interleaves: bool) -> Tree:
    """The mean of f over pieces of the table, which count by their rows.

    Of k interleaved pieces each takes every kth row, so that it is a fair sample even of a sorted table. Then a mean
    over tokens, or a batch's own statistics, come out as on the whole.
    """
    rows = len(jax.tree.leaves(table)[0])
    if rows <= most_rows:
        return f(table)
    if interleaves:
        stride = -(-rows // most_rows)
        size, longer = divmod(rows, stride)
        firsts_by_size = {size + 1: range(longer), size: range(longer, stride)}
    else:
        stride = 1
        rest = rows % most_rows
        firsts_by_size = {rest: range(min(rest, 1)), most_rows: range(rest, rows, most_rows)}
    sums = [_sum_of_shares(f, table, firsts, size, stride) for size, firsts in firsts_by_size.items() if firsts]
    return jax.tree.map(lambda *parts: sum(parts), *sums)


def _sum_of_shares(f: Callable[[Tree], Tree], table: Tree, firsts: range, size: int, stride: int) -> Tree:
    """Over the pieces of `size` rows, `stride` apart, that start at each of `firsts`."""
    weight = size / len(jax.tree.leaves(table)[0])

    @jax.checkpoint
    def share(first: jax.Array) -> Tree:
        piece = jax.tree.map(lambda x: take_rows(x, first + stride * jnp.arange(size)), table)
        return jax.tree.map(lambda x: weight * jnp.asarray(x, wide(x)), f(piece))

    def add(total: Tree, first: jax.Array) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, share(first)), None

    places = jnp.arange(firsts.start, firsts.stop, firsts.step)
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(share, places[0])), places)[0]
