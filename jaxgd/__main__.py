"""Sweep GD, SGD, heavy ball and NAG over step sizes and seeds on l2 logistic regression, and plot the outcome."""

import argparse
import functools
import sys
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgd
from jaxgd._tree import norm

BUNDLED = Path(__file__).parent / "data" / "breast_cancer.npz"
L2, SEEDS, BATCH = 1e-2, 3, 32
STEP_SIZES = np.logspace(-2.5, 2.5, 11)  # in units of 1 / L
MOST_STEPS, WORK = 200, 3e8  # fewer steps for large data, so that they read about this many numbers for each lane
OPTIMIZERS = {
    "gd": jaxgd.gd,
    "sgd": functools.partial(jaxgd.sgd, momentum=0.9),
    "heavy_ball": functools.partial(jaxgd.heavy_ball, momentum=0.9),
    "nag": functools.partial(jaxgd.nag, momentum=0.9),
}


def load(path: Path) -> Any:
    """The problem on the file's `X`, with standardised columns, and `y`."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("not an .npz file; write one with numpy.savez(path, X=X, y=y)")
    with np.load(path) as arrays:
        if not {"X", "y"} <= set(arrays.files):
            raise ValueError(f"it must hold arrays named X and y; found {arrays.files}")
        X, y = arrays["X"], arrays["y"]
    jaxgd.problems.logistic(X, y)  # refuses bad data, in terms of the numbers in the file
    X = X.astype(float)
    spread = np.where(np.ptp(X, axis=0) > 0, X.std(0), np.inf)
    return jaxgd.problems.logistic((X - X.mean(0)) / spread, y, l2=L2, intercept=True)


def compare(problem: Any, output: Path) -> None:
    optimum, rows = jaxgd.minimize(problem), len(jax.tree.leaves(problem.rows)[0])
    steps = int(np.clip(WORK / (rows * optimum.params.size), 10, MOST_STEPS))
    rates = STEP_SIZES / float(problem.L)
    print(f"Logistic regression, {rows} standardised rows, l2 = {L2}: f* = {optimum.value:.8f}, gap {optimum.gap:.0e}")
    print(
        f"{len(rates)} step sizes x {SEEDS} seeds x {steps} steps; momentum 0.9 but for gd; sgd on batches of {BATCH}\n"
    )
    print(f"{'optimizer':<12}{'best learning_rate':<20}{'f - f*':<12}|w - w*|")

    def start(key: jax.Array) -> jax.Array:
        return 0.1 * jax.random.normal(key, optimum.params.shape)

    def excess(values: np.ndarray) -> np.ndarray:
        return np.maximum(values - float(optimum.value), max(float(optimum.gap), 1e-15))  # as far as it is known

    curves, scores = [], []
    for name, factory in OPTIMIZERS.items():
        options = {"steps": steps, "record_every": max(steps // 40, 5), "batch_size": BATCH if name == "sgd" else None}
        runs = jaxgd.sweep(problem, start, factory, {"learning_rate": rates}, seeds=SEEDS, **options)  # type: ignore[arg-type]
        with warnings.catch_warnings(action="ignore"):  # of a winner on the edge, which the figure shows
            best = runs.best()
        rate = best.hyperparams["learning_rate"]
        print(f"{name:<12}{rate:<20.3g}{excess(np.array(best.score)):<12.1e}{norm(best.params - optimum.params):.1e}")
        winner = rates.tolist().index(rate)
        curves.append((runs.history["step"][winner], excess(runs.history["value"][winner])))
        scores.append(excess(runs.score))

    left, right = jaxgd.plot.pair()
    jaxgd.plot.curves(*zip(*curves, strict=True), list(OPTIMIZERS), ax=left)  # type: ignore[call-arg,arg-type,misc]
    jaxgd.plot.scores(rates.tolist(), scores, list(OPTIMIZERS), ax=right)
    left.set(title="Each optimizer at its best step size", ylabel="f - f*")
    right.set(title=f"After {steps} steps", xlabel="learning_rate", ylabel="f - f*")
    left.figure.savefig(output, dpi=100)
    print(f"\nWrote {output}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxgd", description=__doc__)
    about = "an .npz file with features X (rows, columns) and labels y; by default the Wisconsin breast cancer table"
    parser.add_argument("data", nargs="?", type=Path, default=BUNDLED, help=about)
    parser.add_argument("-o", "--output", type=Path, default=Path("jaxgd.png"), help="the figure (default: jaxgd.png)")
    arguments = parser.parse_args(argv)
    if arguments.output.suffix.lower() not in (".png", ".pdf", ".svg"):
        sys.exit(f"jaxgd: cannot write {arguments.output}: the name must end in .png, .pdf or .svg")
    with jax.enable_x64(True):
        try:
            problem = load(arguments.data)
        except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
            sys.exit(f"jaxgd: cannot use {arguments.data}: {getattr(error, 'strerror', None) or error}")
        try:
            compare(problem, arguments.output)
        except OSError as error:
            sys.exit(f"jaxgd: cannot write {arguments.output}: {error.strerror}")


if __name__ == "__main__":
    main()
