import os

import pytest

from histomark.runtime import cores
from histomark.runtime.files import write_text

QUOTA, PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("environment", "cgroup", "expected"),
    [
        ({}, {}, 128),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "8"}, {}, 4),
        ({"SLURM_CPUS_ON_NODE": "8"}, {}, 8),
        ({}, {"cpu.max": "250000 100000\n"}, 3),
        ({}, {"cpu.max": "max 100000\n"}, 128),
        ({}, {QUOTA: "50000\n", PERIOD: "100000\n"}, 1),
        ({}, {QUOTA: "-1\n", PERIOD: "100000\n"}, 128),
    ],
)
def test_cores_follow_the_job_and_not_the_node(
    tmp_path, monkeypatch, environment, cgroup, expected
):
    for name, text in cgroup.items():
        write_text(tmp_path / name, text)
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", cores.SHARE):
        monkeypatch.setenv(name, environment.get(name, ""))
    assert cores.available_cores() == expected
