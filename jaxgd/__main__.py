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

BUNDLED = Path(__file__).parent / "data" / "breast_cancer.npz"
L2, SEEDS, BATCH, STEPS = 1e-2, 3, 32, 200
STEP_SIZES = np.logspace(-2.5, 2.5, 11)  # in units of 1 / L
WORK = 1e6  # rows x outputs x (columns + 50), beyond which a sample of the rows keeps the job to some seconds
OPTIMIZERS = {
    "gd": jaxgd.gd,
    "sgd": functools.partial(jaxgd.sgd, momentum=0.9),
    "heavy_ball": functools.partial(jaxgd.heavy_ball, momentum=0.9),
    "nag": functools.partial(jaxgd.nag, momentum=0.9),
}


def load(path: Path, rows: int | None = None) -> Any:
    """The problem on the file's `X`, with standardised columns, and `y`; or on a sample of about `rows` rows."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("not an .npz file; write one with numpy.savez(path, X=X, y=y)")
    with np.load(path) as arrays:
        if not {"X", "y"} <= set(arrays.files):
            raise ValueError(f"it must hold arrays named X and y; found {arrays.files}")
        X, y = arrays["X"], arrays["y"]
    whole = jaxgd.problems.logistic(X, y)  # refuses bad data, in terms of the numbers in the file
    rows = rows or max(int(WORK / (whole.outputs * (X.shape[1] + 50))), 100)
    print(f"{path.name}: {len(X)} rows, {X.shape[1]} columns, {len(whole.classes)} classes")
    if rows < len(X):
        one_of_each_class = np.unique(y.ravel(), return_index=True)[1]
        sample = np.union1d(np.random.default_rng(0).choice(len(X), rows, replace=False), one_of_each_class)
        print(f"To be quick this uses a random {len(sample)} of the rows; --rows {len(X)} uses them all")
        X, y = X[sample], y[sample]
    X = X.astype(float)
    spread = np.where(np.ptp(X, axis=0) > 0, X.std(0), np.inf)
    return jaxgd.problems.logistic((X - X.mean(0)) / spread, y, l2=L2, intercept=True)


def compare(problem: Any, output: Path) -> None:
    optimum, rates = jaxgd.minimize(problem), STEP_SIZES / float(problem.L)
    print(f"Logistic regression on standardised columns, l2 = {L2}: f* = {optimum.value:.8f}, gap {optimum.gap:.0e}")
    print(
        f"{len(rates)} step sizes x {SEEDS} seeds x {STEPS} steps; momentum 0.9 but for gd; sgd on batches of {BATCH}\n"
    )
    print(f"{'optimizer':<12}{'best learning_rate':<20}{'f - f*':<12}|w - w*|")

    def start(key: jax.Array) -> jax.Array:
        return 0.1 * jax.random.normal(key, optimum.params.shape)

    def excess(values: np.ndarray) -> np.ndarray:
        return np.maximum(values - float(optimum.value), max(float(optimum.gap), 1e-15))  # as far as it is known

    def distance(params: jax.Array) -> float:
        error = np.array(params - optimum.params)
        error[-1] -= error[-1].mean() * (error.ndim > 1)  # a softmax's intercepts may all shift together
        return float(np.linalg.norm(error))

    curves, scores = [], []
    for name, factory in OPTIMIZERS.items():
        options: Any = {"steps": STEPS, "record_every": 5, "batch_size": BATCH if name == "sgd" else None}
        runs = jaxgd.sweep(problem, start, factory, {"learning_rate": rates}, seeds=SEEDS, **options)
        with warnings.catch_warnings(record=True, action="always") as on_edge:
            best = runs.best()
        rate, note = best.hyperparams["learning_rate"], "  (at the edge of the grid)" if on_edge else ""
        print(f"{name:<12}{rate:<20.3g}{excess(np.array(best.score)):<12.1e}{distance(best.params):.1e}{note}")
        winner = rates.tolist().index(rate)
        curves.append((runs.history["step"][winner], excess(runs.history["value"][winner])))
        scores.append(excess(runs.score))

    left, right = jaxgd.plot.pair()
    jaxgd.plot.curves(*zip(*curves, strict=True), list(OPTIMIZERS), ax=left)  # type: ignore[call-arg,arg-type,misc]
    jaxgd.plot.scores(rates.tolist(), scores, list(OPTIMIZERS), ax=right)
    left.set(title="Each optimizer at its best step size", ylabel="f - f*")
    right.set(title=f"After {STEPS} steps", xlabel="learning_rate", ylabel="f - f*")
    left.figure.savefig(output, dpi=100)
    print(f"\nWrote {output}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxgd", description=__doc__)
    about = "an .npz file with features X (rows, columns) and labels y; by default the Wisconsin breast cancer table"
    parser.add_argument("data", nargs="?", type=Path, default=BUNDLED, help=about)
    parser.add_argument("-o", "--output", type=Path, default=Path("jaxgd.png"), help="the figure (default: jaxgd.png)")
    parser.add_argument("--rows", type=int, help="use at most this many rows (default: what takes some seconds)")
    arguments = parser.parse_args(argv)
    if arguments.rows is not None and arguments.rows < 1:
        parser.error(f"--rows must be at least 1; got {arguments.rows}")
    if arguments.output.suffix.lower() not in (".png", ".pdf", ".svg"):
        sys.exit(f"jaxgd: cannot write {arguments.output}: the name must end in .png, .pdf or .svg")
    with jax.enable_x64(True):
        try:
            problem = load(arguments.data, arguments.rows)
        except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
            sys.exit(f"jaxgd: cannot use {arguments.data}: {getattr(error, 'strerror', None) or error}")
        try:
            compare(problem, arguments.output)
        except OSError as error:
            sys.exit(f"jaxgd: cannot write {arguments.output}: {error.strerror}")


if __name__ == "__main__":
    main()
