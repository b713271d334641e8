"""Turns an exported folder of the runner's into one for Triton's native backend."""

from collections.abc import Iterator
from pathlib import Path

from autotune.errors import BadInput
from autotune.model import pbtxt
from autotune.records import Config
from autotune.variants.backends import backend_named
from autotune.variants.rendering import without_runner

FILES = ("model.onnx", "model.xml", "model.pt", "model.pt2")


def _model_file(folder: Path) -> Path:
    """Return the file that a native backend would load, in a model folder with one version."""
    [home] = (path for path in folder.iterdir() if path.name.isdecimal())
    return next((home / name for name in FILES if (home / name).exists()), home)


def native_obstacle(folder: Path, config: Config, measured: pbtxt.ModelConfig) -> str | None:
    """Say why Triton's own backend cannot serve the runner's model in `folder`, if it cannot."""
    if config.trim_padding:
        return "only the runner trims a batch's padding"
    if config.pad_batches:
        return "only the runner pads requests into a batch"
    return backend_named(config.backend).native_obstacle(config, _model_file(folder), measured)


def make_native(folder: Path, config: Config) -> None:
    path, file = folder / "config.pbtxt", _model_file(folder)
    measured = pbtxt.parse(path.read_text(encoding="utf-8"))
    if obstacle := native_obstacle(folder, config, measured):
        raise BadInput("--native", obstacle, "export without it, or choose another --trial")
    home, name = (file.parent, file.name) if file.is_file() else (file, "")
    (home / "model.py").unlink()
    backend_named(config.backend).lay_out_native(home)
    path.write_text(pbtxt.text(without_runner(measured, config, name)), encoding="utf-8")


def native_warnings(config: Config) -> Iterator[str]:
    yield f"the {config.backend} backend was not measured, but the runner: expect other figures"
    yield from backend_named(config.backend).export_warnings(config, pbtxt.empty(), native=True)
    if config.on_gpu:
        yield (
            "the runner's instances each had a context on the GPU, and that backend's share one: "
            "the memory and the best instance count will differ, so tune the exported folder"
        )
