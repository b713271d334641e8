"""Reads the machine's GPUs through NVML. Any one counter may be missing, and is then None."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from autotune.errors import BadInput
from autotune.hardware.locks import is_held
from autotune.hardware.meter import Reading
from autotune.study.site import Gpu

MB = 2**20
THROTTLING = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x60: "thermal",
    0x80: "power brake",
}


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _over(value: float | None, unit: float) -> float | None:
    return None if value is None else value / unit


class Card:
    """Reads one GPU, or one MIG instance of it. `number` is the whole GPU's index in nvidia-smi."""

    def __init__(self, number: int, whole: Any, instance: Any = None) -> None:
        self.number, self._whole = number, whole
        self._handle = whole if instance is None else instance
        memory = self._memory()
        self.gpu = Gpu(
            uuid=_ask(pynvml.nvmlDeviceGetUUID, self._handle),
            name=_ask(pynvml.nvmlDeviceGetName, self._handle),
            compute_capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, whole),
            memory_mb=memory and round(memory.total / MB),
            driver=_ask(pynvml.nvmlSystemGetDriverVersion),
            power_limit_w=_over(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, whole), 1e3),
            mig=instance is not None,
        )

    def read(self) -> Reading:
        handle, whole, memory = self._handle, self._whole, self._memory()
        running = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        held: dict[int, float] = defaultdict(float)
        for process in running or ():
            held[process.pid] += (process.usedGpuMemory or 0) / MB
        # Old drivers know the reasons only by their former name.
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, whole)
        if reasons is None:
            reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, whole)
        throttling = frozenset(name for bits, name in THROTTLING.items() if (reasons or 0) & bits)

        def own(call: Callable[..., Any]) -> Any:
            """Read a counter of the whole GPU, or None for a MIG instance, which has no share."""
            return None if self.gpu.mig else _ask(call, handle)

        busy = own(pynvml.nvmlDeviceGetUtilizationRates)
        return Reading(
            at=time.monotonic(),
            used_mb=memory and memory.used / MB,
            utilization=busy and busy.gpu / 100,
            power_w=_over(own(pynvml.nvmlDeviceGetPowerUsage), 1e3),
            energy_j=_over(own(pynvml.nvmlDeviceGetTotalEnergyConsumption), 1e3),
            throttling=None if reasons is None else throttling,
            processes=None if running is None else dict(held),
            sm_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, whole, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, whole, pynvml.NVML_CLOCK_MEM),
        )

    def _memory(self) -> Any:
        """Read the memory counters, leaving out what the driver reserves if NVML is new enough."""
        info = pynvml.nvmlDeviceGetMemoryInfo
        return _ask(info, self._handle, pynvml.nvmlMemory_v2) or _ask(info, self._handle)


def cards() -> list[Card]:
    """List the GPUs and MIG instances. Raises NVMLError if there is no working driver."""
    pynvml.nvmlInit()
    found = []
    for number in range(pynvml.nvmlDeviceGetCount()):
        whole = _ask(pynvml.nvmlDeviceGetHandleByIndex, number)
        if whole is None:  # the GPU is lost, or we may not use it
            continue
        if (_ask(pynvml.nvmlDeviceGetMigMode, whole) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            found.append(Card(number, whole))
            continue
        for index in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, whole) or 0):
            instance = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, whole, index)
            if instance is not None:
                found.append(Card(number, whole, instance))
    return [card for card in found if card.gpu.uuid]


def choose_cards(
    asked: Sequence[str] | None, place: str, most: int = 1
) -> tuple[list[Card], str | None]:
    """Return up to `most` allowed GPUs of one kind, the unlocked and least busy, and any warning.
    Each is handed on by its UUID, since NVML and CUDA need not number GPUs alike."""
    if asked is not None and not asked:
        return [], None
    try:
        present = cards()
    except pynvml.NVMLError as error:
        if asked:
            fix = "check the driver with nvidia-smi, or remove the key to tune for the CPU"
            raise BadInput(place, f"no GPU can be reached: {error}", fix) from None
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return [], None if error.value in absent else f"no GPU is used, since NVML says: {error}"

    def named(name: str) -> list[Card]:
        return [
            card
            for card in present
            if name == str(card.number) or ("-" in name and str(card.gpu.uuid).startswith(name))
        ]

    for name in asked or ():
        if not named(name):
            listed = ", ".join(f"{card.number} ({card.gpu.uuid})" for card in present)
            raise BadInput(place, f"there is no GPU {name}", f"use one of: {listed or 'none'}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = asked or (None if visible is None else visible.split(","))
    allowed = present if names is None else [c for name in names for c in named(name.strip())]

    def use(card: Card) -> tuple[bool, int]:
        return is_held(str(card.gpu.uuid)), len(card.read().processes or ())

    ranked = sorted(dict.fromkeys(allowed), key=use)
    alike = [c for c in ranked[1:] if c.gpu.name == ranked[0].gpu.name and not use(c)[0]]
    return [*ranked[:1], *alike][:most], None


def choose_card(asked: Sequence[str] | None, place: str) -> tuple[Card | None, str | None]:
    chosen, warning = choose_cards(asked, place)
    return next(iter(chosen), None), warning
