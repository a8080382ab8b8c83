"""Objectives that the drivers' tests share, so that they share compiled programs too."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.tracing import compile

_rng = np.random.default_rng(0)
X = _rng.normal(size=(200, 4)).astype(np.float32)
Y = (X @ [1, -2, 0, 0.5] + 0.3 * _rng.normal(size=200)).astype(np.float32)
DATA, W0 = (X, Y), np.zeros(4, np.float32)
SOLUTION = np.linalg.lstsq(X.astype(float), Y)[0]


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2


def bowl(x, center=1.0):
    return jnp.sum((x - center) ** 2)


def keep(params):
    return {"x": params}


def assert_same(a, b):
    """Bit for bit, with NaN equal to NaN."""
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(a), jax.tree.leaves(b))


@contextlib.contextmanager
def compiles_nothing():
    events = []

    def listen(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


@contextlib.contextmanager
def chunks_called():
    """A list of the executable, and the arguments after the job, of each program of a chunk that runs."""
    call, chunks = compile.Program.__call__, []

    def spy(self, job, *arrays):
        if len(arrays) > 2 and hasattr(arrays[0], "status"):
            chunks.append((self.entry.wait(), arrays))
        return call(self, job, *arrays)

    compile.Program.__call__ = spy
    try:
        yield chunks
    finally:
        compile.Program.__call__ = call
