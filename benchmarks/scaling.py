"""Time and memory at ten times the rows, steps, lanes and leaves. Each size runs in a process of its own."""

import resource
import subprocess
import sys

import jax.numpy as jnp
import numpy as np

import jaxgd
from benchmarks import models
from benchmarks.timing import duration, race, table

SIZES = {"rows": 100_000, "steps": 1_000_000, "lanes": 256, "leaves": 20}


def job(axis, size):
    if axis == "leaves":
        x0 = [jnp.zeros(1000)] * size

        def f(x):
            return sum(jnp.sum((leaf - i) ** 2) for i, leaf in enumerate(x))

        return lambda: jaxgd.minimize(f, x0, jaxgd.nag(0.01, 0.9), steps=1000)
    start, data = (models.logistic_loss, np.zeros(20)), models.classification(size if axis == "rows" else 1000, 20)
    if axis == "lanes":
        grid = {"learning_rate": np.geomspace(1e-3, 1, size)}
        return lambda: jaxgd.sweep(*start, jaxgd.heavy_ball, grid, data=data, batch_size=32, steps=2000)
    options = {"steps": 32} if axis == "rows" else {"steps": size, "batch_size": 1}
    return lambda: jaxgd.minimize(*start, jaxgd.gd(0.01), data=data, **options)


def main():
    rows = []
    for axis, size in SIZES.items():
        outputs = (
            subprocess.check_output([sys.executable, "-m", "benchmarks.scaling", axis, str(n)])
            for n in (size, 10 * size)
        )
        small, large = (list(map(float, output.split())) for output in outputs)
        times = [f"{duration(a)} to {duration(b)} ({b / a:.1f}x)" for a, b in zip(small[:2], large[:2], strict=True)]
        rows.append([f"{size:,} {axis}", *times, f"{small[2] / 1e3:.0f} MB to {large[2] / 1e3:.0f} MB"])
    print(table(["Ten times", "Warm", "First call", "Peak memory of the process"], rows))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        timing = race({"job": job(sys.argv[1], int(sys.argv[2]))}, rounds=3)["job"]
        print(timing.warm, timing.first, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
