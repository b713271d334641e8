"""Makes a model's inputs from raw columns: by the user's function, a tokenizer, or from files."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autotune.data.cells import Misfit, listed
from autotune.data.text import open_text
from autotune.errors import BadInput, require
from autotune.model.signature import Tensor
from autotune.study.arrays import Array
from autotune.study.functions import load_function
from autotune.study.spec import PreprocessSpec

Row = dict[str, Any]
DEFAULT_TOKENS = 512
WORD_STARTS = "first token of each word"  # made beside the inputs; -1 for a word that is cut off


class Preprocess:
    """Turns one row's raw cells into a model's inputs, or raises Misfit."""

    def __init__(
        self,
        spec: PreprocessSpec,
        folder: Path,
        place: Callable[[str], str],
        by_words: bool = False,  # each text is a list of words, however it is written
        stretches: bool = False,  # an image is stretched to the input's size, and none of it cut
    ) -> None:
        self.spec, self._folder, self._place = spec, folder, place
        self.by_words, self._stretches = by_words, stretches

    def by_function(self, row: Row, inputs: Sequence[Tensor]) -> Row:
        function, name = self._function, self.spec.function
        try:
            made = function(row)
        except Exception as error:
            raise Misfit(f"{name} fails on it: {error!r}", "correct the row, or that") from None
        return dict(made) if hasattr(made, "keys") else {inputs[0].name: made}

    def by_tokenizer(self, cells: Iterable[Any], inputs: Sequence[Tensor]) -> Row:
        """Tokenize a row's texts. Pad only if the model fixes the length, so that lengths vary."""
        cells = list(cells)
        by_words = self.by_words or any(isinstance(cell, list | np.ndarray) for cell in cells)
        texts = [_words(cell) if by_words else _text(cell) for cell in cells]
        length, tokenizer = inputs[0].shape[-1], self._tokenizer
        most_tokens = length if length > 0 else self.spec.max_tokens or DEFAULT_TOKENS
        tokenizer.enable_truncation(most_tokens)
        if by_words and hasattr(tokenizer.pre_tokenizer, "add_prefix_space"):
            tokenizer.pre_tokenizer.add_prefix_space = True  # as such a model saw words in training
        encoded = tokenizer.encode(*texts, is_pretokenized=by_words)
        if length > 0:
            encoded.pad(length, pad_id=self._pad_id)
        made = {}
        for name in (tensor.name for tensor in inputs):
            if "mask" in name.lower():
                hides = "pad" in name.lower()  # a padding mask is 1 where there is no token
                made[name] = [1 - shown if hides else shown for shown in encoded.attention_mask]
            elif "type" in name.lower() or "segment" in name.lower():
                made[name] = encoded.type_ids
            elif "position" in name.lower():
                made[name] = list(range(len(encoded.ids)))
            elif encoded.ids not in made.values():
                made[name] = encoded.ids
        if self.by_words:
            spans = (encoded.word_to_tokens(word) for word in range(len(texts[0])))
            made[WORD_STARTS] = [span[0] if span else -1 for span in spans]
        return made

    def from_file(self, file: Path | bytes, tensor: Tensor) -> Any:
        data = file if isinstance(file, bytes) else file.read_bytes()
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
        from PIL import Image, ImageOps

        shape = tensor.shape[-3:]
        planar = shape[0] in (1, 3) and shape[-1] not in (1, 3)  # channels come first
        if len(shape) < 3 or not (planar or shape[-1] in (1, 3)):
            cause = f"'{tensor.name}' has no axis of 1 or 3 channels, to take it as an image"
            raise Misfit(cause, "turn files into inputs with preprocess.function")
        (height, width), channels = (shape[1:], shape[0]) if planar else (shape[:2], shape[2])
        try:
            with Image.open(io.BytesIO(data)) as opened:
                if opened.mode[0] in "IF":
                    cause = "it has more than 8 bits for each pixel"
                    raise Misfit(cause, "scale it in a preprocess.function")
                image = ImageOps.exif_transpose(opened).convert("RGB" if channels == 3 else "L")
        except (OSError, ValueError, Image.DecompressionBombError):
            raise Misfit("it is not a readable image", "remove it, or see 'preprocess'") from None
        if height > 0 and width > 0:
            size = width, height
            if self._stretches:
                image = image.resize(size, Image.Resampling.BILINEAR)
            else:
                image = ImageOps.fit(image, size)
        pixels: Array = np.asarray(image).reshape(image.height, image.width, channels)
        if tensor.dtype.kind == "f":
            mean, deviation = self.spec.image_mean, self.spec.image_std
            if {len(mean), len(deviation)} - {1, channels}:
                cause = f"the model takes {channels} channel(s)"
                raise BadInput(self._place("preprocess"), cause, "give that many means, or one")
            pixels = (pixels / 255 - mean) / deviation
        return pixels.transpose(2, 0, 1) if planar else pixels

    @cached_property
    def _function(self) -> Callable[..., Any]:
        name, place = str(self.spec.function), self._place("preprocess.function")
        return load_function(name, self._folder, place, "(row), returning the inputs by name")[0]

    @cached_property
    def _tokenizer(self) -> Any:
        name, place = str(self.spec.tokenizer), self._place("preprocess.tokenizer")
        require("tokenizers", "data", place)
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the load generator forks
        from tokenizers import Tokenizer

        local = self._folder / Path(name).expanduser()
        try:
            if local.exists():
                file = local / "tokenizer.json" if local.is_dir() else local
                tokenizer = Tokenizer.from_file(str(file))
            else:
                tokenizer = Tokenizer.from_pretrained(name.removeprefix("hf://"))
        except Exception as error:  # the library raises plain Exception
            words = next((line for line in str(error).splitlines() if line), repr(error))
            fix = "give ORG/REPO on Hugging Face, or the path of a tokenizer.json"
            raise BadInput(place, f"cannot load '{name}': {words}", fix) from None
        known = map(tokenizer.token_to_id, ("[PAD]", "<pad>"))
        padding = tokenizer.padding or {"pad_id": next((n for n in known if n is not None), 0)}
        self._pad_id = padding["pad_id"]
        tokenizer.no_padding()
        return tokenizer


def _words(cell: Any) -> list[str]:
    if not (
        words := [_text(str(word) if isinstance(word, int) else word) for word in listed(cell)]
    ):
        raise Misfit("it has no words to tokenize", "give it some, or remove the row")
    return words


def _text(cell: Any) -> str:
    if isinstance(cell, Path):
        with open_text(cell) as file:
            return file.read()
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if not isinstance(cell, str):
        raise Misfit("it has no text to tokenize", "give it one, or check preprocess.text")
    return cell.encode(errors="replace").decode()  # JSON may hold half of a character
