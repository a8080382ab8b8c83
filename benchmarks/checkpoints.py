"""What default saving costs a run in a fresh process: in time, for a small and a large model, and in memory."""

import json
import resource
import sys
import tempfile

import jax
import jax.numpy as jnp
import optax

import jaxgd
from benchmarks import models
from benchmarks.timing import duration, in_fresh_process, once, table
from jaxgd.drivers.host.runner import Runner
from jaxgd.storage.folder import Folder

# The layers, the rows and the steps.
JOBS = {
    "small": ((64, 32, 10), 4096, 7_000_000),
    "large": ((784, 4608, 4608, 10), 4096, 6000),
    "much data": ((1000, 16, 10), 100_000, 1000),
}


def timed(owner, name):
    """A list of the seconds that each call of this method takes from now on."""
    method, seconds = getattr(owner, name), []

    def measured(*args):
        taken, answer = once(lambda: method(*args))
        seconds.append(taken)
        return answer

    setattr(owner, name, measured)
    return seconds


def measure(job, saves):
    """Two long runs differ by more than 3% by chance, so this times what happens outside the chunks instead."""
    sizes, rows, steps = JOBS[job]
    data = models.classification(4096, sizes[0], sizes[-1])
    data = jax.tree.map(jax.jit(lambda x: x[jnp.arange(rows) % len(x)]), data)  # with no copy to raise the peak
    params = jax.block_until_ready(models.mlp_init(jax.random.key(0), sizes))
    chunks, writes = timed(Runner, "advance"), timed(Folder, "write")
    checks = timed(Runner, "closed")  # the last is the run's own, which without a checkpoint is in its last chunk
    with tempfile.TemporaryDirectory() as folder:
        options = {"steps": steps, "checkpoint": folder} if saves else {"steps": min(steps, 10)}
        run = lambda: jaxgd.minimize(models.mlp_loss, params, optax.adam(1e-4), data=data, batch_size=32, **options)
        seconds = once(run)[0]
    return {
        "bytes": sum(x.nbytes for x in jax.tree.leaves(params)),
        "data": data[0].nbytes,
        "seconds": seconds,
        "outside": seconds - sum(chunks) - checks[-1],
        "saves": len(writes),
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def main():
    found = {job: [in_fresh_process(__spec__.name, job, saves) for saves in (0, 1)] for job in JOBS}
    rows = []
    for plain, saving in (found["small"], found["large"]):
        cost = saving["outside"] - plain["outside"]
        size = f"{saving['bytes'] / 1e6:.0f} MB" if saving["bytes"] > 1e6 else f"{saving['bytes'] / 1e3:.0f} KB"
        rows.append(
            [size, duration(saving["seconds"]), saving["saves"], duration(cost), f"{cost / saving['seconds']:.1%}"]
        )
    print(table(["Model", "The run", "Saves", "Their cost", "Share"], rows))
    plain, saving = found["much data"]
    print(
        f"\nWith {saving['data'] / 1e6:.0f} MB of data the process peaks at {saving['peak'] / 1e6:.0f} MB, "
        f"and at {plain['peak'] / 1e6:.0f} MB without a checkpoint."
    )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
