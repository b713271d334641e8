"""Exports a checkpoint with Transformers' own exporters, and checks each result against the
original's answers. Runs in the converter's process."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.client.preprocess import Tokenizer, pixels, token_inputs
from autotune.converters.job import MOST_DIFFERENCE, Job, Unconvertible, difference
from autotune.errors import described
from autotune.model.conversion import ONNX, PROGRAM, TOKENIZER, Conversion

Tensors = dict[str, Any]
OPSET = 18
TEXTS = (
    "Yes.",
    "My card hasn't arrived, and I ordered it 2 weeks ago!",
    "Zoë flew from São Paulo to 東京 on Tuesday; the ticket cost €1,250.",
    "A text that goes on. " * 120,
)
IMAGE_SIZES = ((263, 340), (415, 300), (97, 97))
MOST_PIXEL_DIFFERENCE = 0.01


def convert_tokenizer(job: Job) -> Conversion:
    import transformers

    own = transformers.AutoTokenizer.from_pretrained(job.source, trust_remote_code=False)
    if not hasattr(own, "backend_tokenizer") or len(own) <= len(own.all_special_ids):
        cause = f"no {TOKENIZER} can be made from its files"
        raise Unconvertible(cause, "tokenize in a preprocess.function")
    own.backend_tokenizer.save(str(job.into / TOKENIZER))
    return Conversion(library=f"transformers {transformers.__version__}")


def convert(job: Job) -> Conversion:
    import torch

    from autotune.converters.originals import BY_HAND, load

    original = load(job)

    class Named(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = original.model

        def forward(self, **given: Any) -> Tensors:
            found = original.call(self.model, given)
            return {name: found[name] for name in original.outputs}

    module, about = Named().eval(), original.about
    raw = (
        _images() if about.image else [*TEXTS, *([TEXTS[1:3]] if about.task != "embedding" else [])]
    )
    rows = list(map(original.prepare, raw))
    if about.image and len({row["pixel_values"].shape for row in rows}) > 1:
        raise Unconvertible("its image processor gives each image a size of its own", BY_HAND)
    about = _with_steps(job, about, original.tokenizer, raw, rows)
    example, feeds = _batch(rows[1:3]), [*rows, _batch(rows[:3])]
    with torch.no_grad():
        answers = [module(**feed) for feed in feeds]

    def checked(answer: Callable[[Tensors], Tensors]) -> float:
        with torch.no_grad():
            return max(map(difference, map(answer, feeds), answers))

    axes = ("batch",) if about.image else ("batch", "tokens")
    about = about.but(difference=checked(_as_onnx(module, example, axes, job)))
    if about.difference > MOST_DIFFERENCE:
        cause = (
            f"exported to ONNX, its answers differ from the original's by {about.difference:.2%}"
        )
        raise Unconvertible(cause, f"upgrade transformers, or {BY_HAND}")
    try:
        change = checked(_as_program(module, example, axes, job))
        fault = f"its answers would differ by {change:.2%}" if change > MOST_DIFFERENCE else None
    except Exception as error:
        fault = described(error)[:200]
    if fault:
        (job.into / PROGRAM).unlink(missing_ok=True)
        return about.but(notes=[*about.notes, f"it has no PyTorch variants: {fault}"])
    return about


def _images() -> list[Any]:
    """Make up images of several sizes, with both smooth parts and fine detail."""
    from PIL import Image

    random = np.random.default_rng(0)
    coarse = (random.integers(0, 256, (24, 24, 3), np.uint8) for _ in IMAGE_SIZES)
    return [Image.fromarray(c).resize(size) for c, size in zip(coarse, IMAGE_SIZES, strict=True)]


def _batch(rows: list[Tensors]) -> Tensors:
    """Join rows, and pad them with zeros as the runner does."""
    from torch.nn.utils.rnn import pad_sequence

    return {name: pad_sequence([row[name][0] for row in rows], True) for name in rows[0]}


def _with_steps(
    job: Job, about: Conversion, tokenizer: Any, raw: list[Any], rows: list[Tensors]
) -> Conversion:
    """Keep the tokenizer or the image steps if, in our hands, they give the library's tensors."""
    if about.image:
        for image, row in zip(raw, rows, strict=True):
            image.save(file := io.BytesIO(), "png")
            ours = pixels(file.getvalue(), row["pixel_values"].shape, True, about.image)
            if difference({"pixel_values": ours[None]}, row) > MOST_PIXEL_DIFFERENCE:
                return about.but(no_steps="its image processor does more than scale and crop")
        return about
    if hasattr(tokenizer, "backend_tokenizer"):
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.save(str(job.into / TOKENIZER))
        own = Tokenizer(job.into / TOKENIZER, about.max_tokens or 512)
        encoded = (own.encode([text] if isinstance(text, str) else text) for text in raw)
        made = [token_inputs(each, list(rows[0])) for each in encoded]
        if made == [{name: ids[0].tolist() for name, ids in row.items()} for row in rows]:
            return about
        (job.into / TOKENIZER).unlink()
    return about.but(no_steps=f"its tokenizer does more than a {TOKENIZER} can hold")


def _dynamic(example: Tensors, axes: tuple[str, ...]) -> dict[str, Any]:
    from torch.export import Dim

    return {name: dict.fromkeys(range(len(axes)), Dim.DYNAMIC) for name in example}


def _as_onnx(
    module: Any, example: Tensors, axes: tuple[str, ...], job: Job
) -> Callable[[Tensors], Tensors]:
    """Write the ONNX file, and return a function that runs it."""
    import onnx_ir
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from transformers.exporters import OnnxConfig, OnnxExporter

    config = OnnxConfig(dynamic_shapes=_dynamic(example, axes), opset_version=OPSET)
    program = OnnxExporter().export(module, dict(example), config)
    ClearMetadataAndDocStringPass()(program.model)  # each node has the stack that made it
    graph = program.model.graph
    for value in (*graph.inputs, *graph.outputs):
        named = zip(value.shape, (*axes, *value.shape[len(axes) :]), strict=False)
        value.shape = onnx_ir.Shape([own if isinstance(own, int) else name for own, name in named])
    program.save(job.into / ONNX)
    session = onnxruntime.InferenceSession(job.into / ONNX, providers=["CPUExecutionProvider"])
    inputs, outputs = ([each.name for each in side] for side in (graph.inputs, graph.outputs))

    def answer(feed: Tensors) -> Tensors:
        found = session.run(outputs, {name: feed[name].numpy() for name in inputs})
        return dict(zip(outputs, found, strict=True))

    return answer


def _as_program(
    module: Any, example: Tensors, axes: tuple[str, ...], job: Job
) -> Callable[[Tensors], Tensors]:
    """Write the exported program, and return a function that runs what was written."""
    import torch
    from transformers.exporters import DynamoConfig, DynamoExporter

    config = DynamoConfig(dynamic_shapes=_dynamic(example, axes))
    torch.export.save(DynamoExporter().export(module, dict(example), config), job.into / PROGRAM)
    loaded = torch.export.load(job.into / PROGRAM).module()
    return lambda feed: dict(loaded(**feed))
