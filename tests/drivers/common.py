"""Objectives that the drivers' tests share, so that they share compiled programs too."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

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
