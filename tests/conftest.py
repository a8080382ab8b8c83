import gc
import os

import jax
import matplotlib
import pytest

from jaxgd.tracing import compile

matplotlib.use("Agg")
gc.set_threshold(100_000)  # tracing makes many objects that live long
# Compiling takes most of the suite's time, and this halves it. XLA_FLAGS="" runs the suite on optimised code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_default_matmul_precision", "highest" if jax.default_backend() == "gpu" else None)
if os.environ["XLA_FLAGS"]:
    compile.QUICK = compile.THOROUGH = 0


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
