"""Checks that need several devices, which must be set up before JAX starts. `test_devices.py` runs this file."""

import re
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgd
from jaxgd.drivers import schedule
from jaxgd.tracing import compile
from tests.drivers.common import DATA, W0, X, Y, chunks_called, squares

RATES = {"learning_rate": [0.001, 0.003, 0.01, 0.02, 0.03]}


def shard(x, mesh, *spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), lambda index: x[index])


def run(data, x0=W0, f=squares, steps=40, **options):
    return jaxgd.minimize(f, x0, jaxgd.nag(0.05, 0.5), data=data, steps=steps, **options)


def swept(data, **options):
    return jaxgd.sweep(squares, W0, jaxgd.heavy_ball, RATES, data=data, batch_size=8, steps=40, seeds=3, **options)


def close(a, b):
    np.testing.assert_allclose(a.params, b.params, atol=1e-5)
    np.testing.assert_allclose(a.history["value"], b.history["value"], rtol=1e-4)


def sweep_uses_every_device():
    with chunks_called() as chunks:
        lanes = swept(DATA)
    assert len({device for program, _ in chunks for device in program.runtime_executable().local_devices()}) == 4
    for i, seed in ((0, 0), (4, 2), (3, 1)):
        optimizer = jaxgd.heavy_ball(RATES["learning_rate"][i])
        alone = jaxgd.minimize(squares, W0, optimizer, data=DATA, batch_size=8, steps=40, seed=seed)
        np.testing.assert_allclose(lanes.params[i, seed], alone.params, atol=1e-5)


def devices_of(call):
    with chunks_called() as chunks:
        call()
    return {device for program, _ in chunks for device in program.runtime_executable().local_devices()}


def closures_go_where_their_lanes_do():
    def closure():
        return jaxgd.sweep(lambda w: jnp.sum((w - 1) ** 2), W0, jaxgd.gd, RATES, steps=5, seeds=4)

    assert len(devices_of(closure)) == 4
    with jax.default_device(jax.devices()[2]):
        for call in (closure, lambda: swept(DATA), lambda: run(DATA)):
            assert devices_of(call) == {jax.devices()[2]}

    committed = jax.device_put(DATA, jax.devices()[1])
    scored, wanted = (
        swept(DATA, score=lambda w, rows=rows: squares(w, rows), prune=True) for rows in (committed, DATA)
    )
    np.testing.assert_allclose(scored.score, wanted.score)


def reports_in_pieces_take_sharded_rows(mesh):
    limits = schedule.REPORT_BYTES, schedule.PIECE_BYTES
    schedule.REPORT_BYTES = schedule.PIECE_BYTES = 1000
    close(run(tuple(shard(x, mesh, "x") for x in DATA), batch_size=8), run(DATA, batch_size=8))
    schedule.REPORT_BYTES, schedule.PIECE_BYTES = limits


def data_stays_sharded(mesh):
    data = tuple(shard(x, mesh, "x") for x in DATA)
    for options in ({}, {"batch_size": 8}):
        with chunks_called() as chunks:
            sharded = run(data, **options)
        close(sharded, run(DATA, **options))
        text = chunks[0][0].as_text()
        assert "f32[50,4]" in text
        assert "f32[200,4]" not in text
    close(*(run(rows, batch_size=8, score=jnp.sum) for rows in (data, DATA)))
    close(run(data, batch_size=5, sampling="epochs"), run(DATA, batch_size=5, sampling="epochs"))
    problem_is_solved(data)


def problem_is_solved(data):
    found = jaxgd.minimize(jaxgd.problems.least_squares(*data, l2=0.1))
    np.testing.assert_allclose(found.params, np.linalg.solve(X.T @ X / 200 + 0.1 * np.eye(4), X.T @ Y / 200), atol=1e-3)


def state_is_sharded_as_the_parameters(mesh):
    def f(x):
        return sum(jnp.sum((leaf - 1) ** 2) for leaf in x)

    x0 = [shard(np.arange(8, dtype=np.float32), mesh, "x") for _ in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        run(None, x0, f, steps=7, checkpoint=folder)
        results = run(None, x0, f, checkpoint=folder), jaxgd.minimize(f, x0, prox=jaxgd.prox.l1(0.0))
    for result in results:
        np.testing.assert_allclose(result.params[0], 1, atol=0.01)
    buffers = [x for x in jax.tree.leaves((results[0].params, results[0].state, results[1].params)) if x.ndim]
    assert len(buffers) >= 12
    assert all(x.sharding.is_equivalent_to(x0[0].sharding, 1) for x in buffers)


def a_refusal_names_the_entry_of_a_sharded_array(mesh):
    changed = X.copy()
    changed[137, 2] = 0.25
    with tempfile.TemporaryDirectory() as folder:
        run((shard(X, mesh, "x"), shard(Y, mesh, "x")), checkpoint=folder)
        with pytest.raises(ValueError, match=re.escape(f"had {X[137, 2]!s} at [137, 2], and has 0.25")):
            run((shard(changed, mesh, "x"), shard(Y, mesh, "x")), checkpoint=folder)


def four_devices(kind):
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((4,), ("x",), (AxisType[kind],))
    data_stays_sharded(mesh)
    state_is_sharded_as_the_parameters(mesh)
    reports_in_pieces_take_sharded_rows(mesh)
    a_refusal_names_the_entry_of_a_sharded_array(mesh)
    if kind == "Auto":
        sweep_uses_every_device()
        closures_go_where_their_lanes_do()
    else:
        with jax.set_mesh(mesh):
            close(swept(tuple(shard(x, mesh, "x") for x in DATA)), swept(DATA))


def two_processes(address, index, folder):
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, num_processes=2, process_id=int(index), **options)
    mesh = jax.make_mesh((2,), ("x",))
    data = tuple(shard(x, mesh, "x") for x in DATA)
    assert not data[0].is_fully_addressable
    run(data, steps=15, checkpoint=folder)
    close(run(data, checkpoint=folder), run(DATA))
    close(swept(data), swept(DATA))
    problem_is_solved(data)


if __name__ == "__main__":
    compile.QUICK = compile.THOROUGH = 0  # as in conftest.py, which would start JAX too early
    globals()[sys.argv[1]](*sys.argv[2:])
