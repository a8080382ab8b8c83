"""Cross-validation: the rows dealt into folds, and what each fold trains on and is scored on."""

import copy
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Tree
from jaxgd.batches import arrays
from jaxgd.drivers.arguments import objective_signature, takes_key
from jaxgd.drivers.options import Options
from jaxgd.drivers.start import is_function
from jaxgd.problems import Problem
from jaxgd.tracing.functions import Signature


class Split(NamedTuple):
    """The training side of one fold, and its own rows. A sweep without folds has one split, which holds nothing out."""

    objective: Any
    options: Options
    held_out: Tree = None


def read_folds(folds: Any, objective: Any, options: Options) -> np.ndarray:
    """The fold of each row, counted from 0."""
    table = objective.rows if isinstance(objective, Problem) else options.data
    if table is None or options.feeder is not None or is_function(table):
        raise ValueError("folds needs rows to deal out: data must be arrays, not an iterator, a function or left out")
    arrays.refuse_sparse("data", options.data, "be dealt into folds")
    rows = arrays.row_count(table)
    if np.ndim(folds):
        labels = np.asarray(folds)
        if labels.shape != (rows,):
            raise ValueError(f"folds must be a count, or give the fold of each of the {rows} rows; got {labels.shape}")
        distinct, of_row = np.unique(labels, return_inverse=True)
        if len(distinct) < 2 or (distinct != distinct).any():
            raise ValueError(f"folds must name at least two folds, and no NaN; got {distinct.tolist()}")
        return of_row

    count = _checks.count("folds", folds, 2, rows)
    order = np.random.RandomState(0).permutation(rows)  # NumPy keeps this generator's numbers from release to release
    if isinstance(objective, Problem) and objective.strata is not None:
        order = order[np.argsort(objective.strata[order], kind="stable")]
    of_row = np.empty(rows, int)
    of_row[order] = np.arange(rows) % count
    return of_row


def splits(of_row: np.ndarray, objective: Any, options: Options, has_settings: bool) -> list[Split]:
    """One split for each fold. `has_settings` says that the objective takes some of the sweep's."""
    scores_rows = options.score is not None and "held_out" in Signature(options.score, positional=1).names
    masks = [of_row == fold for fold in range(of_row.max() + 1)]
    if isinstance(objective, Problem):
        own = objective.table if scores_rows else objective.with_rows
        return [
            Split(objective.with_rows(~mask), options, jax.device_put(own(mask)) if scores_rows else own(mask))
            for mask in masks
        ]

    has_key = takes_key(objective_signature(objective, options))
    if (has_settings or has_key or options.model_state is not None) and not scores_rows:
        raise ValueError(
            "folds needs a score that names held_out, as in score(params, held_out): this objective takes a setting, "
            "key or model_state, so its value may hold a penalty or dropout"
        )

    def rows(mask: np.ndarray) -> Tree:
        return jax.tree.map(lambda x: x[np.flatnonzero(mask)], options.data)

    def training_on(mask: np.ndarray) -> Options:
        training = copy.copy(options)
        training.data = rows(mask)
        return training

    return [Split(objective, training_on(~mask), rows(mask)) for mask in masks]
