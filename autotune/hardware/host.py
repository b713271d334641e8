"""Describes the machine that the server runs on."""

import contextlib
import math
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import psutil

# The CPU flags, on x86 and on Arm, of instructions that compute in each precision.
PRECISION_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}


@dataclass(frozen=True)
class Host:
    cpu: str
    cores: int
    memory_gb: int
    half_precisions: tuple[str, ...]


def read_host() -> Host:
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            fields.setdefault(key.strip(), value.strip())
    flags = set(fields.get("flags", fields.get("Features", "")).split())
    return Host(
        cpu=fields.get("model name", platform.machine()),
        cores=usable_cores(),
        memory_gb=round(psutil.virtual_memory().total / 2**30),
        half_precisions=tuple(name for name, needed in PRECISION_FLAGS.items() if flags & needed),
    )


def usable_cores(cpu_max: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Count the cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = cpu_max.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores


def memory_mb(processes: list[psutil.Process]) -> float | None:
    """Return the processes' resident memory, counting shared libraries and weights once.
    Proportional set size would too, but it falls whenever another process maps the same files."""
    own, shared = 0, dict[str, int]()
    for process in processes:
        try:
            memory, program = process.memory_info(), process.name()
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            return None
        own += memory.rss - memory.shared
        shared[program] = max(shared.get(program, 0), memory.shared)
    return round((own + sum(shared.values())) / 2**20, 1) or None
