"""How many processor cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

SHARE = "HISTOMARK_CORES"
"""The environment variable that holds one worker's share of the job's cores."""

CGROUP = Path("/sys/fs/cgroup")


def available_cores() -> int:
    """The cores of this job's allocation, which on a cluster is less than the node has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # SLURM sets the first only if the job asked with --cpus-per-task.
    names = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", SHARE)
    limits = [int(limit) for name in names if (limit := os.environ.get(name, "")).isdecimal()]
    return max(1, min([cores or 1, *limits, *_container_quota()]))


def thread_limits(cores: int) -> dict[str, str]:
    """The environment that holds a new process to `cores`: torch, BLAS, numba, OpenCV and ours."""
    names = [f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")]
    names += ["VECLIB_MAXIMUM_THREADS", "OPENCV_FOR_THREADS_NUM", SHARE]
    return dict.fromkeys(names, str(cores))


def _container_quota() -> list[int]:
    """The limit that `docker --cpus` or Kubernetes sets, if any. Affinity does not show it."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no quota is "max" in cgroup 2, and -1 in cgroup 1
            quota, period = map(int, " ".join((CGROUP / f).read_text() for f in files).split())
            return [math.ceil(quota / period)] if quota > 0 else []
    return []
