"""Turns text or an image into a model's inputs, just as was done when the model was evaluated.

Its settings are in preprocess.json. It needs numpy, and either tokenizers or pillow.
"""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


class Tokenizer:
    """Tokenizes one text or a pair. It pads only to a `length` that the model fixes."""

    def __init__(self, file: Path, most_tokens: int, length: int = -1, by_words: bool = False):
        os.environ.setdefault(
            "TOKENIZERS_PARALLELISM", "false"
        )  # its threads do not survive a fork
        import tokenizers

        self._own, self._length = tokenizers.Tokenizer.from_file(str(file)), length
        known = map(self._own.token_to_id, ("[PAD]", "<pad>"))
        padding = self._own.padding or {"pad_id": next((n for n in known if n is not None), 0)}
        self.pad_id, self.by_words = padding["pad_id"], by_words
        self._own.no_padding()
        self._own.enable_truncation(length if length > 0 else most_tokens)
        if by_words and hasattr(self._own.pre_tokenizer, "add_prefix_space"):
            self._own.pre_tokenizer.add_prefix_space = True  # as the model saw words in training

    def encode(self, texts: Sequence[Any]) -> Any:
        encoded = self._own.encode(*texts, is_pretokenized=self.by_words)
        if self._length > 0:
            encoded.pad(self._length, pad_id=self.pad_id)
        return encoded


def token_inputs(encoded: Any, names: Sequence[str]) -> dict[str, list[int]]:
    """Fill masks, types and positions by their names, and the first other input with the ids."""
    made, has_ids = {}, False
    for name in names:
        if "mask" in name.lower():
            hides = "pad" in name.lower()  # a padding mask is 1 where there is no token
            made[name] = [1 - shown if hides else shown for shown in encoded.attention_mask]
        elif "type" in name.lower() or "segment" in name.lower():
            made[name] = encoded.type_ids
        elif "position" in name.lower():
            made[name] = list(range(len(encoded.ids)))
        elif not has_ids:
            made[name], has_ids = encoded.ids, True
    return made


def word_starts(encoded: Any, words: int) -> list[int]:
    """Return the position of each word's first token, or -1 for a word that was cut off."""
    return [span[0] if span else -1 for span in map(encoded.word_to_tokens, range(words))]


@dataclass(frozen=True)
class ImageSteps:
    """How an image is brought to a model's size and range. With no `resize`, it is scaled until it
    covers the input. In any case it is then cropped about its centre."""

    mean: Sequence[float] = (0.0,)  # of values from 0 to 1
    std: Sequence[float] = (1.0,)
    resize: Sequence[int] = ()  # the shorter side; or the height and the width
    resample: int = 3  # Pillow's number for the filter: 2 is bilinear, and 3 bicubic
    rounds_crop: bool = False  # an odd margin is rounded to even, as by torchvision, and not down


def image_layout(shape: Sequence[int]) -> tuple[int, int, int, bool] | None:
    """Return an input's height, width and channels, and whether the channels come first."""
    if len(shape) < 3:
        return None
    first, middle, last = shape[-3:]
    if last in (1, 3):
        return first, middle, last, False
    return (middle, last, first, True) if first in (1, 3) else None


def pixels(data: bytes, shape: Sequence[int], is_float: bool, steps: ImageSteps) -> Array:
    """Decode an image's file for an input of that shape, or raise ValueError."""
    from PIL import Image, ImageOps

    layout = image_layout(shape)
    assert layout
    height, width, channels, planar = layout
    try:
        with Image.open(io.BytesIO(data)) as opened:
            is_deep = opened.mode[0] in "IF"
            image = ImageOps.exif_transpose(opened).convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, Image.DecompressionBombError):
        raise ValueError("it is not a readable image") from None
    if is_deep:
        raise ValueError("it has more than 8 bits for each pixel")
    if height > 0 and width > 0 and not steps.resize:
        image = ImageOps.fit(image, (width, height))
    elif height > 0 and width > 0:
        size = steps.resize[::-1]
        if len(size) == 1:
            size = [int(size[0] * side / min(image.size)) for side in image.size]
        if size[0] * size[1] > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise ValueError("it is too narrow to be scaled")
        margins = (size[0] - width) / 2, (size[1] - height) / 2
        left, top = (round(each) if steps.rounds_crop else int(each) for each in margins)
        image = image.resize((size[0], size[1]), steps.resample)
        image = image.crop((left, top, left + width, top + height))
    values: Array = np.asarray(image).reshape(image.height, image.width, channels)
    if is_float:
        values = (values / 255 - steps.mean) / steps.std
    return values.transpose(2, 0, 1) if planar else values


class Preprocessor:
    """Makes a request's tensors by the settings in a folder's preprocess.json."""

    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / "preprocess.json").read_text(encoding="utf-8"))
        self._inputs = self.settings["inputs"]
        if text := self.settings.get("text"):
            length = next(iter(self._inputs.values()))["shape"][-1]
            file = folder / "tokenizer.json"
            self._tokenizer = Tokenizer(file, text["max_tokens"], length, text["by_words"])

    def from_texts(self, rows: Sequence[Sequence[Any]]) -> dict[str, Array]:
        """Tokenize rows of one text or two, padded to the longest. Where each text is a list of
        words, `word_starts` is given too."""
        encoded = list(map(self._tokenizer.encode, rows))
        longest = max(map(len, encoded))
        for each in encoded:
            each.pad(longest, pad_id=self._tokenizer.pad_id)
        made = self._stacked([token_inputs(each, list(self._inputs)) for each in encoded])
        if self._tokenizer.by_words:
            starts = [word_starts(each, len(rows[0][0])) for each in encoded]
            made["word_starts"] = np.array(starts, np.int32)
        return made

    def from_images(self, files: Sequence[bytes]) -> dict[str, Array]:
        [(name, own)], steps = self._inputs.items(), ImageSteps(**self.settings["image"])
        is_float = own["dtype"].startswith("float")
        return self._stacked(
            [{name: pixels(data, own["shape"], is_float, steps)} for data in files]
        )

    def _stacked(self, rows: Sequence[dict[str, Any]]) -> dict[str, Array]:
        made = {}
        for name, own in self._inputs.items():
            batch = np.array([row[name] for row in rows], own["dtype"])
            made[name] = batch if batch.ndim == len(own["shape"]) else batch[0]
        return made


def best_classes(scores: Array, names: Sequence[str], each_alone: bool) -> tuple[Array, Array]:
    """Return the name of the highest class along the last axis, and its probability. Logits get a
    softmax, or a sigmoid if classes do not exclude each other and so stand `each_alone`."""
    scores = scores.astype(np.float64)
    best, top = scores.argmax(axis=-1), scores.max(axis=-1)
    are_shares = (scores >= 0).all(axis=-1) & np.isclose(scores.sum(axis=-1), 1, atol=0.01)
    if each_alone:
        shares = np.exp(-np.logaddexp(0, -top))
    else:
        shares = np.where(are_shares, top, np.exp(top - np.logaddexp.reduce(scores, axis=-1)))
    labels = np.array(names or list(map(str, range(scores.shape[-1]))), object)[best]
    return np.asarray(labels, object), np.asarray(shares, np.float32)
