"""What a model's own files said of it, when it was converted to ONNX from another format."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from autotune.client.preprocess import ImageSteps
from autotune.records import Record

Task = Literal["classification", "scoring", "regression", "tagging", "answering", "embedding"]
ONNX, PROGRAM, TOKENIZER, LABELS = "model.onnx", "model.pt2", "tokenizer.json", "labels.txt"


class Conversion(Record):
    """A converted model's description. Its folder holds ONNX, and any of the other three files."""

    folder: Path = Path()
    library: str  # that read the original, with its version
    task: Task | None = None
    output: str | None = None  # the one that the task is judged by
    classes: tuple[str, ...] = ()
    each_alone: bool = False  # a row may have several classes
    max_tokens: int | None = None
    image: ImageSteps | None = None
    no_steps: str | None = None  # why the original's tokenizer or image processor was not taken
    is_tabular: bool = False
    columns: tuple[str, ...] = ()  # the features that its one input holds, in order
    categories: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # in their codes' order
    choices: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # that an input of text has
    no_missing: dict[str, str] = Field(default_factory=dict)  # why an input can have no such value
    difference: float = 0  # the largest that was found from the original's answers, as a share
    notes: tuple[str, ...] = ()

    @property
    def tokenizer(self) -> Path | None:
        return path if (path := self.folder / TOKENIZER).exists() else None
