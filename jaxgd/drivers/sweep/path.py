"""A regularisation path: a linear model's penalties from the strongest down, each started from the last solution."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxgd._tree import Tree
from jaxgd.drivers.host.hooks import call_back
from jaxgd.drivers.host.runner import Hook, Runner, drive
from jaxgd.drivers.options import Options
from jaxgd.drivers.stopping import Status
from jaxgd.drivers.sweep.axes import in_order
from jaxgd.drivers.sweep.families import Family
from jaxgd.drivers.sweep.fleet import Fleet


def is_path(families: list[Family], options: Options) -> bool:
    """Whether the settings are penalties of a `Problem` that its own method solves to a minimum."""
    return options.to_minimum and all(map(_is_over_penalties, families))


def _is_over_penalties(family: Family) -> bool:
    job = family.lanes.job
    problem = job.objective.problem
    if problem is None or job.method.optimizer is not None or job.source.random:
        return False
    return bool(family.lanes.mapped) and family.lanes.mapped.keys() <= set(problem.penalty_names)


def waves(fleet: Fleet) -> list[np.ndarray]:
    """The variants of each wave, which has one setting of every family. Its seeds and folds run side by side."""
    wave_of = np.zeros(fleet.shape[1], int)
    for family in fleet.families:
        strongest_first = np.lexsort([-x for x in family.lanes.mapped.values()])
        wave_of[family.variants[strongest_first]] = np.arange(len(strongest_first))
    return [wave_of == wave for wave in range(wave_of.max() + 1)]


def begin_path(fleet: Fleet, runner: Runner) -> None:
    """Start the first wave. The lanes of later ones wait at its start."""
    first = waves(fleet)[0]
    runner.position |= {"wave": 0, "active": first}
    runner.groups = runner.started([(family.start.params, None) for family in fleet.families], first)
    carries = [_everywhere(carry, first[ids]) for carry, ids in zip(runner.carries(), fleet.variants, strict=True)]
    runner.groups = fleet.resting(carries, ~first) + runner.groups


def follow_path(fleet: Fleet, runner: Runner, hooks: Sequence[Hook]) -> None:
    """Drive one wave after another."""
    all_waves = waves(fleet)
    runner.position.setdefault("wave", len(all_waves) - 1)  # in format 1 all the lanes ran at once
    _go_back_if_steps_have_grown(fleet, runner, all_waves[: runner.position["wave"]])
    drive(runner, hooks)
    for wave in range(runner.position["wave"] + 1, len(all_waves)):
        with runner.changing():
            runner.groups = runner.closed(runner.groups, Status.OUT_OF_STEPS)
        call_back(runner)
        _start_wave(runner, wave, all_waves[wave], _warm_starts(fleet, runner))
        drive(runner, hooks)


def _go_back_if_steps_have_grown(fleet: Fleet, runner: Runner, earlier_waves: list[np.ndarray]) -> None:
    """A resumed path is followed again from the first wave that ran out of fewer steps than there are now."""
    carries = runner.carries()
    status, steps = in_order(fleet.variants, [(carry.status, carry.last.step) for carry in carries])
    could_go_on = ((status == Status.OUT_OF_STEPS) & (steps < runner.end)).any(0)
    for wave, chosen in enumerate(earlier_waves):
        if could_go_on[chosen].any():
            runner.groups = fleet.resting(carries, np.ones_like(chosen))
            _start_wave(runner, wave, chosen, [carry.last.report.params for carry in carries])
            return


def _start_wave(runner: Runner, wave: int, chosen: np.ndarray, starts: list[Tree]) -> None:
    with runner.changing():
        runner.t = 0
        runner.opens = True
        runner.position |= {"wave": wave, "active": chosen}
        runner.groups = runner.groups + runner.started([(params, None) for params in starts], chosen)


def _warm_starts(fleet: Fleet, runner: Runner) -> list[Tree]:
    """This wave's solutions, in the place of every setting; or the family's own start, where they diverged."""
    solved = runner.position["active"]
    groups = [group for group in runner.groups if solved[group.places[1]].all()]
    ends = fleet.join([(group.places, (group.carry.status, group.carry.last.report.params)) for group in groups])

    def warm_start(family: Family, end: Tree) -> Tree:
        if end is None:  # its path has ended
            return None
        status, solution = _everywhere(end, solved[family.variants])
        usable = status != Status.DIVERGED
        return jax.tree.map(
            lambda x, start: np.where(usable.reshape(usable.shape + (1,) * (x.ndim - 2)), x, start),
            solution,
            family.start.params,
        )

    return list(map(warm_start, fleet.families, ends, strict=True))


def _everywhere(tree: Tree, is_it: np.ndarray) -> Tree:
    """A family's tree, with the entries of one setting in the place of every setting's."""
    return jax.tree.map(lambda x: np.broadcast_to(x[:, is_it][:, :1], x.shape), tree)
