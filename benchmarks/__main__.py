"""Run the benchmarks, each in a process of its own, and print their tables."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
NAMES = [
    *("machine", "tuning", "pruning", "first_calls", "convolutions", "networks", "other_networks", "sweeps", "steps"),
    *("training", "checkpoints", "overhead", "scaling", "bare", "robustness", "linear", "paths", "svrg", "accelerator"),
]

ONE_DEVICE_FOR_MANY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": ""}  # the tests run in several processes


def has_accelerator():
    """Asked in another process, so that this one holds none of the device's memory."""
    code = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip() != "cpu"


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}; by default all")
parser.add_argument("--write", action="store_true", help="put the tables into docs/benchmarks.md")
parser.add_argument("--tests", action="store_true", help="run the tests first, on the same device")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"no benchmark named {min(unknown)}")

if arguments.tests:
    subprocess.run([sys.executable, "-m", "pytest", "-m", ""], check=True, env=os.environ | ONE_DEVICE_FOR_MANY)

for name in arguments.names or [name for name in NAMES if name != "accelerator" or has_accelerator()]:
    tables = subprocess.check_output([sys.executable, "-m", f"benchmarks.{name}"], text=True).strip()
    print(f"## {name}\n\n{tables}\n", flush=True)
    if arguments.write:
        before, after = re.split(
            rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", PAGE.read_text("utf-8"), maxsplit=1, flags=re.DOTALL
        )
        PAGE.write_text(f"{before}{tables}\n{after}", "utf-8")
