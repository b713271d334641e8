"""Describes Triton's Python backend, for a model that is the user's own code."""

from pathlib import Path

from autotune.model.source import Model
from autotune.variants.backend import Backend, main_file


class Python(Backend):
    def open_folder(self, model: Model, home: Path) -> Model:
        main_file(model.config, home, "model.py")
        return super().open_folder(model, home)

    def may_complete(self, model: Model) -> bool:
        code = (path.read_bytes() for path in model.files.values() if path.suffix == ".py")
        return any(b"auto_complete_config" in text for text in code)


BACKEND = Python("python", suffixes=(".py",), runs_user_code=True)
