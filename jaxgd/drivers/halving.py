"""Successive halving (Jamieson and Talwalkar, 2016): when a sweep stops its losers, and which they are."""

import math

import numpy as np

MOST_HALVINGS = 6


def rungs(settings: int, steps: int) -> list[int]:
    """When to score: ..., steps / 4, steps / 2, enough to leave about four settings. The first rung drops none."""
    if settings <= 2:
        return []
    halvings = min(max(math.ceil(math.log2(settings / 4)), 1), MOST_HALVINGS)
    return sorted({steps >> k for k in range(1, halvings + 2)} - {0})


def survivors(before: np.ndarray, now: np.ndarray, passed: int, left: int) -> np.ndarray:
    """Which settings go on, from their scores at the last rung and at this one (inf for those that are out).

    `passed` rungs lie behind, and the run's length doubles `left` more times. Early on, the step that wins in the end
    looks slow. So half of the places go to the leaders, and the rest to the best forecasts, where each doubling gains
    half as much as the last one did.
    """
    places, alive = max(math.ceil(len(now) / 2**passed), 2), np.isfinite(now)
    with np.errstate(invalid="ignore"):
        forecast = now - left * np.maximum(before - now, 0) / 2
    leads = np.argsort(np.argsort(now)) < math.ceil(places / 2)
    return alive & np.isin(np.arange(len(now)), np.lexsort((forecast, ~leads))[:places])
