"""The job's cores are used by default, and their number changes no result."""

import os
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from histomark.errors import InputError
from histomark.runtime import memory
from histomark.runtime.workers import pool
from histomark.runtime.workers.forks import can_fork, on_forks
from tests.support import write_bags

needs_fork = pytest.mark.skipif(not can_fork(), reason="only Linux forks")


@needs_fork
def test_copies_give_their_results_in_order():
    calls = [partial(lambda n: (n, os.getpid()), n) for n in range(7)]
    numbers, processes = zip(*on_forks(calls, 2), strict=True)
    assert numbers == tuple(range(7))
    assert os.getpid() not in processes


@needs_fork
def test_a_copys_error_or_death_reaches_the_caller():
    def refuse():
        raise InputError("No good.")

    with pytest.raises(InputError, match="No good"):
        list(on_forks([int, refuse], 2))
    with pytest.raises(MemoryError):
        list(on_forks([int, lambda: os.kill(os.getpid(), signal.SIGKILL)], 2))


def test_a_pools_worker_does_the_work_itself(monkeypatch):
    monkeypatch.setattr("multiprocessing.current_process", lambda: SimpleNamespace(daemon=True))
    assert list(on_forks([os.getpid] * 2, 2)) == [os.getpid()] * 2


@needs_fork
def test_a_model_does_not_depend_on_the_number_of_cores(tmp_path):
    write_bags(tmp_path, 30)
    script = """
import histomark, torch
from histomark.mil import fitting
from histomark.training import devices
devices.available_cores, forked = lambda: 2, fitting.on_forks
fitting.on_forks = lambda calls, processes: print(processes) or forked(calls, processes)
for cores in (1, 2):
    torch.set_num_threads(cores)
    settings = {"optimiser.members": 2, "optimiser.epochs": 3}
    histomark.train(
        "cohort.csv", str(cores), target="label", features="features", folds=2, settings=settings
    )
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_WAIT_POLICY": "passive"},
    )
    assert done.stdout.split() == ["1", "2"], done.stderr
    for name in ("predictions.csv", "model/weights.safetensors"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()


@pytest.mark.parametrize(
    ("slides", "gigabytes", "gpus", "options", "expected"),
    [
        (100, 64, "", {}, 8),
        (9, 64, "", {}, 2),
        (1, 64, "", {}, 1),
        (100, 7, "", {}, 2),
        (100, 1, "", {}, 1),
        (100, 64, "0,1", {}, 2),
        (100, 64, "0,1", {"device": "cuda:1"}, 1),
        (100, 64, "0,1", {"device": "cpu"}, 8),
        (100, 64, "", {"shard": "1/10"}, 2),
        (100, 64, "", {"workers": 0}, 0),
    ],
)
def test_the_default_workers_fit_the_job(monkeypatch, slides, gigabytes, gpus, options, expected):
    monkeypatch.setattr(pool, "available_cores", lambda: 8)
    monkeypatch.setattr(pool, "available_bytes", lambda: gigabytes * 1e9)
    monkeypatch.setattr(pool.sys, "platform", "linux")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    given = SimpleNamespace(**{"workers": None, "device": "auto"} | options)
    assert pool.Spread.of(given, slides, worker_gb=3).workers == expected


def test_a_jobs_memory_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3")
    assert memory.available_bytes() == 3 * 2**20
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.available_bytes() == 1000
