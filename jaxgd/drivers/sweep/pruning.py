"""Successive halving (Jamieson and Talwalkar, 2016): when a sweep stops its losers, and which they are.

A setting is ranked by the score of the mean of its recent iterates. At a large step the iterates scatter around a good
point, which a decaying schedule will reach later, and which their mean shows now.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _checks
from jaxgd.drivers.carry import Carry
from jaxgd.drivers.host.groups import Group
from jaxgd.drivers.host.runner import Hook, Runner, drive
from jaxgd.drivers.job import Job
from jaxgd.drivers.stopping import RUNNING, Status
from jaxgd.drivers.sweep.fleet import Fleet

SHARES = (8, 4, 2)  # the rungs lie at steps / 8, steps / 4 and steps / 2
FEWEST = 2  # settings that go on to the end


def rungs(prune: Any, settings: int, steps: int | None) -> list[int]:
    """The steps at which half of the settings are dropped. A few settings have only the later rungs."""
    if prune is False or prune is None:
        return []
    earliest = 1 if prune is True else max(_checks.count("prune", prune), 1)
    if steps is None:
        raise ValueError("prune needs steps, since its rungs are shares of the run")
    halvings = math.ceil(math.log2(settings / FEWEST)) if settings > FEWEST else 0
    shares = SHARES[max(len(SHARES) - halvings, 0) :]
    return sorted(rung for rung in {max(steps // share, earliest) for share in shares} if rung < steps)


def survivor_count(settings: int, passed: int) -> int:
    """How many of the settings go on after so many rungs."""
    return min(max(math.ceil(settings / 2**passed), FEWEST), settings)


def survivors(scores: np.ndarray, passed: int) -> np.ndarray:
    """Which settings go on, from their scores (inf for those that are out) at the last of the `passed` rungs."""
    ranks = np.argsort(np.argsort(scores, kind="stable"))
    return np.isfinite(scores) & (ranks < survivor_count(len(scores), passed))


def successive_halving(fleet: Fleet, rungs: list[int], runner: Runner, hooks: Sequence[Hook]) -> None:
    """Drive the lanes from rung to rung, and end the losers at each."""
    if rungs and (group := runner.groups[-1]).is_running:
        runner.compiler.compile(_recent_scores, group.lanes, group.carry)  # while the first steps compile
    for halvings, rung in enumerate(rungs, 1):
        if rung <= runner.position["passed"]:  # as in a run that was resumed
            continue
        drive(runner, hooks, until=rung)
        if runner.t < rung or not runner.is_running:
            return
        with runner.changing():
            scores = _scores(fleet, runner)
            if np.isfinite(scores).any():
                _drop_all_but(np.repeat(survivors(scores, halvings), max(fleet.folds, 1)), fleet, runner)
            runner.position["passed"] = rung
        for hook in hooks:
            hook(runner)
    drive(runner, hooks)


def _drop_all_but(kept: np.ndarray, fleet: Fleet, runner: Runner) -> None:
    """End the other variants. Only a group that holds both kinds is dealt out again: the rest stay as they are."""

    def is_mixed(group: Group) -> bool:
        return len(set(kept[group.places[1]])) > 1

    groups = [group for group in runner.groups if not is_mixed(group)]
    if mixed := list(filter(is_mixed, runner.groups)):
        dealt = np.isin(np.arange(len(kept)), np.concatenate([group.places[1] for group in mixed]))
        carries = runner.carries([group for group in runner.groups if dealt[group.places[1]].any()])
        groups = [group for group in groups if not dealt[group.places[1]].any()]
        groups += fleet.groups(carries, dealt & ~kept) + fleet.groups(carries, dealt & kept)
    winners = [group for group in groups if kept[group.places[1]].all()]
    losers = [group for group in groups if not kept[group.places[1]].all()]
    runner.groups = runner.closed(losers, Status.PRUNED) + winners
    runner.position["active"] = kept


def _scores(fleet: Fleet, runner: Runner) -> np.ndarray:
    """Each setting's mean score over its seeds and folds; inf if it is out. A lane that has ended keeps its own."""
    scores = np.full(fleet.shape, np.inf)
    for group in runner.groups:
        is_out = np.array(group.carry.status) == Status.DIVERGED
        scores[np.ix_(*group.places)] = np.where(is_out, np.inf, np.array(group.carry.shown.score))

    running = [group for group in runner.groups if group.is_running]
    programs = [runner.compiler.compile(_recent_scores, group.lanes, group.carry) for group in running]
    calls = [functools.partial(p, group.lanes, group.carry) for p, group in zip(programs, running, strict=True)]
    for group, recent in zip(running, runner.call_all(calls), strict=True):
        places = np.ix_(*group.places)
        scores[places] = np.where(np.array(group.carry.status) == RUNNING, recent, scores[places])
    scores[np.isnan(scores) | ~runner.position["active"]] = np.inf
    return scores.reshape(fleet.shape[0], len(fleet.space.settings), -1).mean((0, 2))


def _recent_scores(lanes: Any, carry: Carry) -> jax.Array:
    """Each lane's score at the mean of its recent iterates and of its model's floating state.

    With `patience` a lane ends on its best row, so that counts where it is better: the lane may since have overfitted.
    """

    def score(job: Job, carry: Carry) -> jax.Array:
        assert carry.recent is not None
        count, *totals = carry.recent

        def mean(now: jax.Array, total: jax.Array) -> jax.Array:
            if not jnp.issubdtype(now.dtype, jnp.inexact):
                return now
            return jnp.where(count > 0, total / jnp.maximum(count, 1), now).astype(now.dtype)

        recent = job.score(*jax.tree.map(mean, job.solver().point(carry.state), tuple(totals)))
        return recent if carry.best is None else jnp.fmin(recent, carry.best.score)

    return lanes.map(score, carry, in_turns=True)
