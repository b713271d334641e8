"""NVML's functions on made-up GPUs, with pynvml's own errors and constants.

A process is on a GPU when it has left a file in the ledger: see `gpu_ledger` in known_model.py.
"""

import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import psutil
import pynvml

MB = 2**20
RESERVED_MB = 500
HOST_OFFSET = 5_000_000  # beyond any real id


@dataclass
class Device:
    uuid: str = "GPU-00000000-1111-2222-3333-444444444444"
    name: str = "Stand-in GPU"
    capability: tuple = (9, 0)
    watts: float = 200
    busy_percent: int = 75
    sm_mhz: int = 1980
    reasons: int = 0
    strangers: dict = field(default_factory=dict)  # by id, the megabytes of each
    errors: dict = field(default_factory=dict)  # by the function's name after nvmlDeviceGet
    instances: list = field(default_factory=list)  # MIG's
    is_instance: bool = False
    host_ids: bool = False  # as seen from inside a container


class Nvml:
    def __init__(self, monkeypatch, ledger, devices, init_error=None):
        self.ledger, self.devices, self._init_error, self._up = ledger, devices, init_error, False
        ledger.mkdir(exist_ok=True)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(pynvml, "nvmlInit", self._init)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.00")
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(devices))
        answers = {
            "HandleByIndex": lambda index: devices[index],
            "UUID": lambda d: d.uuid,
            "Name": lambda d: d.name,
            "CudaComputeCapability": lambda d: d.capability,
            "EnforcedPowerLimit": lambda d: 700_000,
            "PowerUsage": lambda d: int(d.watts * 1e3),
            "TotalEnergyConsumption": lambda d: int(time.monotonic() * d.watts * 1e3),
            "UtilizationRates": lambda d: SimpleNamespace(gpu=d.busy_percent, memory=10),
            "ClockInfo": lambda d, kind: d.sm_mhz if kind == pynvml.NVML_CLOCK_SM else 2619,
            "CurrentClocksEventReasons": lambda d: d.reasons,
            "CurrentClocksThrottleReasons": lambda d: d.reasons,
            "MigMode": self._mig_mode,
            "MaxMigDeviceCount": lambda d: 7,
            "MigDeviceHandleByIndex": self._instance,
            "MemoryInfo": self._memory,
            "ComputeRunningProcesses": self._processes,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", self._checked(name, answer))

    def _init(self):
        if self._init_error:
            raise pynvml.NVMLError(self._init_error)
        self._up = True

    def _checked(self, name, answer):
        def call(subject, *rest):
            device = self.devices[subject] if name == "HandleByIndex" else subject
            code = device.errors.get(name) if self._up else pynvml.NVML_ERROR_UNINITIALIZED
            if device.instances and name in ("MemoryInfo", "ComputeRunningProcesses"):
                code = pynvml.NVML_ERROR_NO_PERMISSION
            if (device.instances or device.is_instance) and name == "UtilizationRates":
                code = pynvml.NVML_ERROR_NOT_SUPPORTED
            if code:
                raise pynvml.NVMLError(code)
            return answer(subject, *rest)

        return call

    def _mig_mode(self, device):
        if device.capability < (8, 0):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [int(bool(device.instances))] * 2

    def _instance(self, device, index):
        if index >= len(device.instances):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return device.instances[index]

    def _held(self, device):
        entries = {int(path.name): path.read_text().split() for path in self.ledger.glob("[0-9]*")}
        return device.strangers | {
            pid + HOST_OFFSET * device.host_ids: float(entry[1])
            for pid, entry in entries.items()
            if entry[:1] == [device.uuid] and psutil.pid_exists(pid)
        }

    def _memory(self, device, version=None):
        used = sum(self._held(device).values()) + (0 if version else RESERVED_MB)
        return SimpleNamespace(total=80_000 * MB, used=int(used * MB))

    def _processes(self, device):
        return [
            SimpleNamespace(pid=pid, usedGpuMemory=None if device.host_ids else int(mb * MB))
            for pid, mb in self._held(device).items()
        ]
