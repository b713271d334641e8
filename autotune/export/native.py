"""Turns an exported folder of the runner's into one for Triton's native backend."""

from collections.abc import Iterator
from pathlib import Path

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.records import Config
from autotune.variants.backends import backend_named
from autotune.variants.rendering import without_runner

FILES = ("model.onnx", "model.xml", "model.pt", "model.pt2")


def make_native(folder: Path, config: Config) -> None:
    [home] = (path for path in folder.iterdir() if path.name.isdecimal())
    file = next((name for name in FILES if (home / name).exists()), "")
    path, backend = folder / "config.pbtxt", backend_named(config.backend)
    measured = pbtxt.parse(path.read_text(encoding="utf-8"))
    pads = "only the runner pads requests into a batch" if config.pad_batches else None
    pads = "only the runner trims a batch's padding" if config.trim_padding else pads
    if obstacle := pads or backend.native_obstacle(config, home / file, measured):
        raise BadInput("--native", obstacle, "export without it, or choose another --trial")
    (home / "model.py").unlink()
    backend.lay_out_native(home)
    path.write_text(pbtxt.text(without_runner(measured, config, file)), encoding="utf-8")


def native_warnings(config: Config) -> Iterator[str]:
    yield f"the {config.backend} backend was not measured, but the runner: expect other figures"
    yield from backend_named(config.backend).export_warnings(config, pbtxt.empty(), native=True)
    if config.on_gpu:
        yield (
            "the runner's instances each had a context on the GPU, and that backend's share one: "
            "the memory and the best instance count will differ, so tune the exported folder"
        )
