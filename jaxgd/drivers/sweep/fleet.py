"""All the lanes of a sweep: how they are dealt into groups and onto devices, and the result that they make."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._checks import same_shapes
from jaxgd._tree import Tree
from jaxgd.batches.arrays import size_in_bytes
from jaxgd.drivers import losses, stopping
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host import devices
from jaxgd.drivers.host.groups import Group, Places
from jaxgd.drivers.host.history import History
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.job import Outline
from jaxgd.drivers.rows import slot
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.drivers.sweep.axes import family_record, from_axes, in_order, stacked, to_axes
from jaxgd.drivers.sweep.families import Family
from jaxgd.drivers.sweep.result import Sweep
from jaxgd.drivers.sweep.settings import Space
from jaxgd.drivers.sweep.widths import Shape, cut
from jaxgd.tracing.calls import Packed

THREAD_BYTES = 2**23  # a smaller copy is over before a thread has started


class Fleet:
    """The `Layout` of a sweep. Its arrays have the leading axes (seed, variant), where a variant is a setting with one
    of the folds. A family's arrays have its own variants alone."""

    def __init__(self, families: list[Family], shapes: list[Shape], space: Space, folds: int) -> None:
        """`shapes` are those of each family's groups. `folds` is 0 for a sweep without any."""
        self.families = families
        self.shapes = shapes
        self.space = space
        self.folds = folds
        self.variants = [family.variants for family in families]
        self.job = max((family.lanes.job for family in families), key=lambda job: job.goal.spacing)
        self.shape: tuple[int, ...] = len(self.job.seed), sum(map(len, self.variants))
        self.is_sharded = devices.is_sharded(self.job)
        self.placed: dict[tuple[int, Any], Any] = {}  # each family's lanes, with their data on each device

        self.family_of = np.zeros(self.shape[1], int)
        self.place_of = np.zeros(self.shape[1], int)  # in its family
        for index, variants in enumerate(self.variants):
            self.family_of[variants] = index
            self.place_of[variants] = np.arange(len(variants))

    def split(self, trees: list[Tree], chosen: Any = None) -> Iterator[tuple[Packed, Places, Tree]]:
        """The groups go to the devices in turn, unless the data already spans several."""
        spreads = jax.local_device_count() > 1 and not self.is_sharded
        homes = itertools.cycle(devices.local_devices() if spreads else [None])
        for index, (family, shape) in enumerate(zip(self.families, self.shapes, strict=True)):
            settings = np.arange(len(family.variants)) if chosen is None else np.flatnonzero(chosen[family.variants])
            all_seeds = cut(np.arange(self.shape[0]), shape.seeds)
            for seeds, part in itertools.product(all_seeds, cut(settings, shape.settings)):
                device = next(homes)
                if (index, device) not in self.placed:
                    self.placed[index, device] = devices.place(family.lanes.replace(turn=shape.turn), device)
                lanes = Packed(self.placed[index, device].select(seeds, part), device)
                yield lanes, (seeds, family.variants[part]), lanes.beside(_at(trees[index], _block(seeds, part)))

    def join(self, parts: list[tuple[Places, Tree]]) -> list[Tree]:
        """A lane that is in no part is left unwritten."""
        trees: list[Tree] = [None] * len(self.families)
        copies: dict[int, list[Any]] = {}
        for (seeds, variants), part in parts:
            index = self.family_of[variants[0]]
            if trees[index] is None:
                lead = self.shape[0], len(self.variants[index])
                trees[index] = jax.tree.map(lambda x, lead=lead: np.empty((*lead, *x.shape[2:]), x.dtype), part)
            places = _block(seeds, self.place_of[variants])
            for whole, piece in zip(jax.tree.leaves(trees[index]), jax.tree.leaves(part), strict=True):
                copies.setdefault(id(whole), []).append((whole, places, piece))
        # Large arrays are filled side by side, since the time goes into the new pages of memory.
        is_small = size_in_bytes(trees) < THREAD_BYTES or self.is_sharded
        devices.run_all([functools.partial(_copy, pieces) for pieces in copies.values()], in_order=is_small)
        return trees

    def by_family(self, table: Tree) -> list[Tree]:
        return [_at(table, (slice(None), variants)) for variants in self.variants]

    def from_result(self, fields: Tree) -> Tree:
        return jax.tree.map(lambda x: from_axes(x, len(self.space.shape), self.folds), fields)

    def labels(self, lane: tuple[int, ...]) -> dict[str, Any]:
        setting, fold = divmod(lane[1], max(self.folds, 1))
        labels = {"hyperparams": dict(self.space.settings[setting]), "seed": int(self.job.seed[lane[0]])}
        return labels | {"fold": fold} if self.folds else labels

    def restored(self, carries: list[Carry], position: dict[str, Any]) -> list[Group]:
        return self.resting(carries, ~position["active"]) + self.groups(carries, position["active"])

    def groups(self, carries: list[Carry], chosen: np.ndarray) -> list[Group]:
        """The `chosen` variants in groups that can take steps, with their part of each family's carries."""
        parts = self.split(carries, chosen)
        return [
            Group(lanes, places, part).holding(jax.device_put(part, may_alias=False)) for lanes, places, part in parts
        ]

    def resting(self, carries: list[Carry], chosen: np.ndarray) -> list[Group]:
        """The `chosen` variants in groups with no program and no device. A lane that has not ended is out of steps."""
        groups = []
        for carry, variants in zip(carries, self.variants, strict=True):
            if (is_chosen := chosen[variants]).any():
                carry = _at(carry, (slice(None), is_chosen))
                group = Group(None, (np.arange(self.shape[0]), variants[is_chosen]), carry)
                groups.append(group.with_status(np.where(carry.status == RUNNING, Status.OUT_OF_STEPS, carry.status)))
        return groups

    def outline(self) -> Outline:
        """That of every family's rows, in the widest of their dtypes."""
        first, *others = (family.outline for family in self.families)
        for other in others:
            if not same_shapes(first, other):
                shapes = " and ".join(str(jax.tree.map(np.shape, each.row)) for each in (first, other))
                raise ValueError(f"record and the metrics must have the same shapes for every setting; got {shapes}")

        def widest(*columns: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(columns[0].shape, jax.numpy.result_type(*(x.dtype for x in columns)))

        return jax.tree.map(widest, first, *others)

    def result(self, runner: Runner, groups: list[Group], history: History) -> Sweep:
        lean = [group._replace(carry=group.carry._replace(recent=None, fallback=None)) for group in groups]
        carries = runner.carries(lean)
        fields = in_order(self.variants, [_numbers(carry) for carry in carries])
        has_fixed_end = not runner.options.to_minimum and runner.options.feeder is None
        is_whole = has_fixed_end and Status.OUT_OF_STEPS not in fields["status"]
        last = runner.end if is_whole else max(int(fields["steps"].max()), 0)
        history.widen(runner.every(last))
        history.resize(slot(last, history.every) + 1)
        fields["history"] = history.final(fields["steps"])
        fields["steps"] = np.maximum(fields["steps"], 0)
        fields |= losses.batch_values([carry.log for carry in carries], lambda parts: in_order(self.variants, parts))
        batch_steps = fields.pop("batch_steps", ())

        shape = (*self.space.shape, self.shape[0], *[self.folds] * bool(self.folds))
        records = [
            family_record(f.variants, f.start.view, carry.shown.report.params, carry.shown.model_state, carry.state)
            for f, carry in zip(self.families, carries, strict=True)
        ]
        return Sweep(
            **jax.tree.map(lambda x: to_axes(x, shape, self.folds), fields),
            **stacked(records, shape, self.folds),
            batch_steps=batch_steps,
            _has_batch_means=self.job.observers.has_batch_means,
            grid=self.space.grid,
            settings=self.space.settings,
            seeds=self.job.seed.tolist(),
            folds=self.folds,
            _families=records,
        )


def _copy(pieces: list[tuple[np.ndarray, Any, Any]]) -> None:
    for whole, places, piece in pieces:
        whole[places] = piece


def _block(rows: np.ndarray, columns: np.ndarray) -> Any:
    """The index of these rows and columns: slices where they lie together, with which NumPy copies far sooner."""
    if all(np.all(np.diff(ids) == 1) for ids in (rows, columns)):
        return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    return np.ix_(rows, columns)


def _at(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda x: x[index], tree)


def _numbers(carry: Carry) -> dict[str, Any]:
    """The fields of a result that are one number for each lane."""
    shown = carry.shown
    has_no_value = (carry.status == Status.DIVERGED) & (carry.best is None)
    figures = {"value": shown.report.value, "gap": shown.report.gap, "score": shown.score}
    return {name: np.where(has_no_value, np.inf, x) for name, x in figures.items()} | {
        "grad_norm": shown.report.grad_norm,
        "steps": carry.last.step,
        "status": carry.status,
        "evaluations": carry.evaluations.astype(int) + stopping.on_host(carry.stopping).evaluations.astype(int),
        "_shown_steps": shown.step,
    }
