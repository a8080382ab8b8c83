"""No save makes a folder worse: not when it is killed, when the disk is full, or while another process reads."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgd
from jaxgd.storage import changes, digests, saves
from jaxgd.storage.folder import Folder
from tests.drivers.common import assert_same, squares
from tests.drivers.test_checkpoint import contents, run, swept

ROOT = Path(__file__).parents[2]
VICTIM = """
import sys
import tests.conftest  # the same options for XLA
import jaxgd
from tests.drivers import test_checkpoint
job = getattr(test_checkpoint, sys.argv[2])
job(10**9, checkpoint=jaxgd.Checkpoint(sys.argv[1], every=7, keep=1))  # so that most kills land in a save
"""


def saved_step(folder):
    return int(np.max(jaxgd.load(folder).steps)) if list(folder.glob("step_*")) else -1


@pytest.mark.parametrize("job", [run, swept])
@pytest.mark.slow
def test_killed_at_random_moments(job, tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 0.3, 3):
        before = saved_step(tmp_path)
        victim = subprocess.Popen([sys.executable, "-c", VICTIM, tmp_path, job.__name__], cwd=ROOT)
        try:
            while saved_step(tmp_path) <= before:
                assert victim.poll() is None
                time.sleep(0.05)
            time.sleep(delay)
        finally:
            victim.kill()
            victim.wait()
    steps = saved_step(tmp_path) + 1000
    assert_same(job(steps, checkpoint=jaxgd.Checkpoint(tmp_path, keep=1)), job(steps))
    assert [path.name for path in tmp_path.iterdir()] == [f"step_{steps}"]


@pytest.mark.parametrize("job", [run, swept])
@pytest.mark.parametrize("room", [0, 300, 3000])
def test_a_full_disk_leaves_the_last_save_and_the_result(job, room, tmp_path):
    policy = jaxgd.Checkpoint(tmp_path, keep=1)
    job(100, checkpoint=policy)
    before, whole = contents(tmp_path), job(200)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # a write past this size then fails
    try:
        with pytest.raises(OSError, match="File too large") as caught:
            job(200, checkpoint=policy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == before
    assert_same(caught.value.result, whole)
    assert_same(job(200, checkpoint=policy), whole)


def test_an_older_save_goes_only_once_the_new_one_is_on_the_disk(tmp_path, monkeypatch):
    events, fsync, rename = [], os.fsync, Path.rename
    run(10, checkpoint=tmp_path)
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(Path, "rename", lambda old, new: events.append(Path(new).name) or rename(old, new))
    run(20, checkpoint=jaxgd.Checkpoint(tmp_path, keep=1))
    shown, deleted = events.index("step_20"), events.index("step_10")
    new = tmp_path / "step_20"
    assert {path.stat().st_ino for path in (new, *new.rglob("*"))} <= set(events[:shown])
    assert tmp_path.stat().st_ino in events[shown:deleted]


@pytest.mark.parametrize(
    "theirs",
    [
        "step_10/notes.txt",
        "step_30/notes.txt",
        "step_900/a/b",
        "step_20/notes.txt",
        "step_20/about/notes.txt",
        "step_7",
    ],
)
def test_the_users_own_files_stay(theirs, tmp_path):
    policy = jaxgd.Checkpoint(tmp_path, keep=1)
    run(20, checkpoint=policy)
    (tmp_path / theirs).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / theirs).write_text("mine")
    for steps in (30, 40):
        run(steps, checkpoint=policy)
        assert jaxgd.load(tmp_path).steps == jaxgd.load(tmp_path, step=steps).steps == steps
    assert (tmp_path / theirs).read_text() == "mine"


def test_a_folder_with_only_the_users_steps_is_refused(tmp_path):
    (tmp_path / "step_10").mkdir()
    for save in (run(5).save, lambda folder: run(5, checkpoint=folder)):
        with pytest.raises(ValueError, match="holds other files, such as 'step_10'"):
            save(tmp_path)


@pytest.mark.parametrize("lost", ["about", "arrays"])
def test_a_damaged_save_names_the_one_before(lost, tmp_path):
    run(20, checkpoint=jaxgd.Checkpoint(tmp_path, every=10))
    shutil.rmtree(tmp_path / "step_20" / lost)
    with pytest.raises(ValueError, match=r"damaged.*load\(folder, step=10\)"):
        jaxgd.load(tmp_path)
    assert_same(jaxgd.load(tmp_path, step=10).params, run(10).params)


def test_load_reads_again_if_its_save_is_replaced_meanwhile(tmp_path, monkeypatch):
    def replaced_first(*arguments):
        monkeypatch.undo()
        run(20).save(tmp_path)
        return read(*arguments)

    read = saves._read_items
    run(10).save(tmp_path)
    monkeypatch.setattr(saves, "_read_items", replaced_first)
    assert_same(jaxgd.load(tmp_path), run(20))


def test_load_sees_only_whole_saves_while_another_writes(tmp_path):
    def write():
        for step in range(1, 60):
            Folder(tmp_path).write({"x": np.full(20_000, step)}, {"step": step}, keep=1)

    Folder(tmp_path).write({"x": np.zeros(20_000)}, {"step": 0}, keep=1)
    writer = threading.Thread(target=write)
    writer.start()
    seen = set()
    while writer.is_alive():
        save = Folder(tmp_path).open(None)
        assert (save.tree()["x"] == save.about["step"]).all()
        seen.add(save.about["step"])
    assert len(seen) > 1
    assert Folder(tmp_path).open(None).about["step"] == 59


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_a_file_system_may_have_no_locks(code, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert_same(run(10, checkpoint=tmp_path), jaxgd.load(tmp_path))


def test_the_digests_make_no_copy_of_the_data(tmp_path):
    rows = jnp.ones((2**20, 8)), jnp.ones(2**20)
    options = {"data": rows, "batch_size": 8, "steps": 2}
    jaxgd.minimize(squares, np.zeros(8), optax.sgd(0.1), checkpoint=tmp_path / "warm", **options)
    tracemalloc.start()
    jaxgd.minimize(squares, np.zeros(8), optax.sgd(0.1), checkpoint=tmp_path / "timed", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows[0].nbytes / 4


@pytest.mark.parametrize("seed", range(12))
def test_a_digest_does_not_depend_on_its_pieces_and_a_summary_finds_one_change(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    dtype = ["float32", "float64", "bfloat16", "int8", "bool", "complex64"][seed % 6]
    old = (rng.normal(size=rng.integers(2, 9, rng.integers(1, 4))) * 50).astype(dtype).T
    whole = digests.digest(old)
    monkeypatch.setattr(digests, "PIECE", 7)
    monkeypatch.setattr(changes, "PIECE", 7)
    assert digests.digest(old) == whole

    new, place = old.copy(), tuple(rng.integers(old.shape).tolist())
    new[place] = not old[place] if dtype == "bool" else old[place] / 2 + 46
    assert changes.one_change(changes.summary(old), changes.summary(new), new) == (place, old[place], new[place])
    if dtype != "bool":
        new.flat[0], new.flat[-1] = old.flat[0] + 1, old.flat[-1] + 1
        assert changes.one_change(changes.summary(old), changes.summary(new), new) is None
