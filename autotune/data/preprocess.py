"""Makes a model's inputs from raw columns: by the user's function, a tokenizer, or from files."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autotune.client.preprocess import (
    ImageSteps,
    Tokenizer,
    image_layout,
    pixels,
    token_inputs,
    word_starts,
)
from autotune.converters.checkpoints import tokenizer_file
from autotune.data.cells import Misfit, listed
from autotune.data.text import open_text
from autotune.errors import BadInput, described, require
from autotune.model.conversion import Conversion
from autotune.model.signature import Tensor
from autotune.study.arrays import Array
from autotune.study.functions import load_function
from autotune.study.sizes import small
from autotune.study.spec import PreprocessSpec

Row = dict[str, Any]
DEFAULT_TOKENS = 512
BILINEAR = 2
MOST_FILE_BYTES = 2**30
# These are made beside the inputs.
WORD_STARTS = "first token of each word"  # -1 for a word that is cut off
CONTEXT = "the second text"  # with the position of its first token, and each token's offsets
TEXTS = "the texts that were tokenized"


class Preprocess:
    """Turns one row's raw cells into a model's inputs, or raises Misfit. What the study's `spec`
    leaves open is taken from what a converted model has of its `own`."""

    def __init__(
        self,
        spec: PreprocessSpec,
        folder: Path,
        place: Callable[[str], str],
        by_words: bool = False,  # each text is a list of words, however it is written
        stretches: bool = False,  # an image is stretched to the input's size, and none of it cut
        with_context: bool = False,
        own: Conversion | None = None,
    ) -> None:
        self.spec, self.own, self._folder, self._place = spec, own, folder, place
        self.by_words, self._stretches, self.with_context = by_words, stretches, with_context
        self._tokenizers: dict[tuple[int, bool], Tokenizer] = {}
        self.used: Row = {}  # the settings for text or images, once a row has had them
        if (spec.text or spec.max_tokens) and not self.tokenizes:
            cause = (own and own.no_steps) or "text and max_tokens are for a tokenizer"
            fix = "remove them" if spec.function else "add 'tokenizer: ORG/REPO'"
            raise BadInput(place("preprocess"), cause, fix)
        if own and own.max_tokens and (spec.max_tokens or 0) > own.max_tokens:
            cause = f"the model takes at most {own.max_tokens} tokens"
            raise BadInput(place("preprocess.max_tokens"), cause, "lower it, or leave it out")

    @property
    def tokenizes(self) -> bool:
        return bool(
            self.spec.tokenizer or (self.own and self.own.tokenizer and not self.spec.function)
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """Return the names of the features that make up one input, if they are known."""
        return self.spec.columns or (self.own.columns if self.own else ())

    @property
    def settings(self) -> Row:
        """Return how text or images were made into inputs; or if none were, how they would be."""
        if self.used or self.spec.function:
            return self.used
        if self.tokenizes:
            texts = len(self.spec.text) or (2 if self.own and self.own.task == "answering" else 1)
            return {"text": {"max_tokens": self._most_tokens, "by_words": False, "texts": texts}}
        has_steps = self.own and self.own.image and not self.own.no_steps
        return {"image": vars(self.own.image)} if self.own and has_steps else {}

    def by_function(self, row: Row, inputs: Sequence[Tensor]) -> Row:
        function, name = self.function[0], self.spec.function
        try:
            made = function(row)
        except Exception as error:
            cause = f"{name} fails on it: {described(error)}"
            raise Misfit(cause, "correct the row, or that") from None
        return dict(made) if hasattr(made, "keys") else {inputs[0].name: made}

    def by_tokenizer(self, cells: Iterable[Any], inputs: Sequence[Tensor]) -> Row:
        """Tokenize a row's texts. Pad only if the model fixes the length, so that lengths vary."""
        cells = list(cells)
        by_words = self.by_words or any(isinstance(cell, list | np.ndarray) for cell in cells)
        texts = [_words(cell) if by_words else _text(cell) for cell in cells]
        encoded = self._tokenizer(inputs[0].shape[-1], by_words).encode(texts)
        made: Row = {**token_inputs(encoded, [tensor.name for tensor in inputs]), TEXTS: texts}
        if not self.used:
            own = {"max_tokens": self._most_tokens, "by_words": by_words, "texts": len(texts)}
            self.used = {"text": own}
        if self.by_words:
            made[WORD_STARTS] = word_starts(encoded, len(texts[0]))
        if self.with_context and len(texts) == 2:
            inside = [at for at, side in enumerate(encoded.sequence_ids) if side == 1]
            offsets = np.array(encoded.offsets, np.int32)[inside]
            made[CONTEXT] = texts[1], inside[0] if inside else 0, offsets
        return made

    def from_file(self, file: Path | bytes, tensor: Tensor) -> Any:
        data = file if isinstance(file, bytes) else _read(file)
        if tensor.datatype == "BYTES":
            return data
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            try:
                return np.load(io.BytesIO(data), allow_pickle=False)
            except (ValueError, EOFError) as error:
                raise Misfit(f"it cannot be read: {error}", "save it as plain numbers") from None
        if tensor.datatype == "UINT8" and len(tensor.shape) <= 2:  # the model decodes the file
            return np.frombuffer(data, np.uint8)
        return self._image(data, tensor)

    def _image(self, data: bytes, tensor: Tensor) -> Array:
        require("PIL", "data", self._place("preprocess"))
        by_hand = "turn files into inputs with preprocess.function"
        if self.own and self.own.no_steps:
            raise BadInput(self._place("model"), self.own.no_steps, by_hand)
        if (layout := image_layout(tensor.shape)) is None:
            cause = f"'{tensor.name}' has no axis of 1 or 3 channels, to take it as an image"
            raise Misfit(cause, by_hand)
        steps, is_float = (self.own and self.own.image) or ImageSteps(), tensor.dtype.kind == "f"
        if "image_mean" in self.spec.model_fields_set:
            steps = replace(steps, mean=self.spec.image_mean)
        if "image_std" in self.spec.model_fields_set:
            steps = replace(steps, std=self.spec.image_std)
        if self._stretches:
            steps = replace(steps, resize=layout[:2], resample=BILINEAR)
        if is_float and {len(steps.mean), len(steps.std)} - {1, layout[2]}:
            cause = f"the model takes {layout[2]} channel(s)"
            raise BadInput(self._place("preprocess"), cause, "give that many means, or one")
        self.used = {"image": vars(steps)}
        try:
            return pixels(data, tensor.shape, is_float, steps)
        except ValueError as error:
            raise Misfit(str(error), "remove it, or read it in a preprocess.function") from None

    @cached_property
    def function(self) -> tuple[Callable[..., Any], Path]:
        """Return the user's function, and its file."""
        name, place = str(self.spec.function), self._place("preprocess.function")
        return load_function(name, self._folder, place, "(row), returning the inputs by name")

    @cached_property
    def tokenizer_file(self) -> Path:
        if not self.spec.tokenizer and self.own and self.own.tokenizer:
            return self.own.tokenizer
        place = self._place("preprocess.tokenizer")
        return tokenizer_file(str(self.spec.tokenizer), self._folder, place)

    @property
    def _most_tokens(self) -> int:
        return self.spec.max_tokens or (self.own and self.own.max_tokens) or DEFAULT_TOKENS

    def _tokenizer(self, length: int, by_words: bool) -> Tokenizer:
        if (length, by_words) not in self._tokenizers:
            require("tokenizers", "data", place := self._place("preprocess.tokenizer"))
            file = self.tokenizer_file
            try:
                made = Tokenizer(file, self._most_tokens, length, by_words)
            except Exception as error:  # the library raises plain Exception
                fix = "give ORG/REPO on Hugging Face, or the path of a tokenizer.json"
                raise BadInput(
                    place, f"cannot load '{self.spec.tokenizer}': {error}", fix
                ) from None
            self._tokenizers[length, by_words] = made
        return self._tokenizers[length, by_words]


def _words(cell: Any) -> list[str]:
    if not (
        words := [_text(str(word) if isinstance(word, int) else word) for word in listed(cell)]
    ):
        raise Misfit("it has no words to tokenize", "give it some, or remove the row")
    return words


def _read(file: Path) -> bytes:
    return small(file, "one request's file", MOST_FILE_BYTES).read_bytes()


def _text(cell: Any) -> str:
    if isinstance(cell, Path):
        with open_text(small(cell, "one request's text")) as file:
            return file.read()
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if not isinstance(cell, str):
        raise Misfit("it has no text to tokenize", "give it one, or check preprocess.text")
    return cell.encode(errors="replace").decode()  # JSON may hold half of a character
