"""Loads a checkpoint with its own library, and reads its task. Runs in the converter's process."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from autotune.client.preprocess import ImageSteps
from autotune.converters.checkpoints import CONFIG, TRUST_CODE
from autotune.converters.job import Job, Unconvertible
from autotune.model.conversion import Conversion, Task

Tensors = dict[str, Any]
BY_HAND = "export it to ONNX yourself, and give that file"
# By how an architecture's name ends: the task, and the outputs.
HEADS: dict[str, tuple[Task, tuple[str, ...]]] = {
    "ForSequenceClassification": ("classification", ("logits",)),
    "ForImageClassification": ("classification", ("logits",)),
    "ForTokenClassification": ("tagging", ("logits",)),
    "ForQuestionAnswering": ("answering", ("start_logits", "end_logits")),
}
ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
WARPED_FROM = 384  # from this size on, ConvNeXt's processor stretches an image and crops nothing


@dataclass(frozen=True)
class Original:
    model: Any
    call: Callable[[Any, Tensors], Any]  # gives the model's outputs by name
    outputs: tuple[str, ...]
    about: Conversion
    prepare: Callable[[Any], Tensors]  # the library's own tensors for a text or an image
    tokenizer: Any = None


def load(job: Job) -> Original:
    config = json.loads((job.source / CONFIG).read_bytes())
    is_timm = "pretrained_cfg" in config
    if not (is_timm or config.get("model_type") in transformers.CONFIG_MAPPING):
        if not config.get("auto_map"):
            cause = f"Transformers {transformers.__version__} knows no '{config.get('model_type')}'"
            raise Unconvertible(f"{cause} model", f"upgrade it, or {BY_HAND}")
        if not job.trust.remote_code:
            raise Unconvertible("its architecture is code of its own", TRUST_CODE)
    settings = job.source / "config_sentence_transformers.json"
    kind = json.loads(settings.read_bytes()).get("model_type") if settings.exists() else None
    if kind not in (None, "SentenceTransformer", "CrossEncoder"):
        raise Unconvertible(f"it is a {kind}, which is not converted", BY_HAND)
    if (job.source / "modules.json").exists() and kind != "CrossEncoder":
        return _sentence_transformer(job)
    usual = "ForImageClassification" if is_timm and config.get("num_classes") else "Model"
    return _transformer(job, (config.get("architectures") or [usual])[0], is_timm)


def _sentence_transformer(job: Job) -> Original:
    import sentence_transformers

    model = sentence_transformers.SentenceTransformer(
        str(job.source),
        device="cpu",
        trust_remote_code=job.trust.remote_code,
        model_kwargs={"dtype": torch.float32},
    )
    if model.transformers_model is None:
        raise Unconvertible("it holds no transformer", BY_HAND)
    prompt = model.prompts.get(model.default_prompt_name or "")
    about = Conversion(
        library=f"sentence-transformers {sentence_transformers.__version__}",
        task="embedding",
        output="sentence_embedding",
        max_tokens=model.max_seq_length,
        notes=[f"its prompt {prompt!r} is not added: begin each text with it"] if prompt else [],
    )

    def prepare(text: str) -> Tensors:
        return _taken(model.preprocess([text]), model.transformers_model)

    outputs = ("sentence_embedding",)
    return Original(
        model, lambda m, given: m(dict(given)), outputs, about, prepare, model.tokenizer
    )


def _transformer(job: Job, architecture: str, is_timm: bool) -> Original:
    head = next((end for end in HEADS if architecture.endswith(end)), "")
    if architecture.endswith(GENERATORS):
        fix = "tune it on an LLM server, with 'server.protocol: openai' and a search_space preset"
        raise Unconvertible(f"it is a {architecture}, which generates", fix)
    if not head and not architecture.endswith(ENCODERS):
        raise Unconvertible(f"it is a {architecture}, whose task is not one that is read", BY_HAND)
    trusted = {"trust_remote_code": job.trust.remote_code}
    model, loaded = getattr(transformers, f"AutoModel{head}").from_pretrained(
        job.source, dtype=torch.float32, output_loading_info=True, **trusted
    )
    if missing := sorted(key for key in loaded["missing_keys"] if head or "pooler." not in key):
        cause = f"it has no weights for {missing[0]}, which would be random"
        raise Unconvertible(cause, "give a checkpoint that was trained for its task")
    takes = "pixel_values" if is_timm else model.main_input_name
    if takes not in ("input_ids", "pixel_values"):
        raise Unconvertible(f"it takes {takes}, and only text and images are read", BY_HAND)
    hidden = "last_hidden_state" if takes == "input_ids" else "pooler_output"
    task, outputs = HEADS.get(head, ("embedding", (hidden,)))
    about = Conversion(library=f"transformers {transformers.__version__}", output=outputs[0])
    about = _with_classes(about.but(task=task), model.config)
    if not head and takes == "input_ids":
        note = "the model has no head and no pooling, so it answers with a vector for each token"
        about = about.but(notes=[note])

    def call(model: Any, given: Tensors) -> Any:
        return model(**given)

    if takes == "pixel_values":
        return Original(model, call, outputs, *_with_images(job, about, is_timm))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.source, **trusted)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        fix = "save its tokenizer in the same folder, with tokenizer.save_pretrained"
        raise Unconvertible("it has no tokenizer's files", fix)
    positions = getattr(model.config, "max_position_embeddings", None) or 512
    # RoBERTa and its kin number their positions from after the padding token's.
    offset = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    most = min(tokenizer.model_max_length, positions - (0 if offset is None else offset + 1))

    def prepare(text: Any) -> Tensors:
        texts = [text] if isinstance(text, str) else text
        return _taken(
            tokenizer(*texts, truncation=True, max_length=most, return_tensors="pt"), model
        )

    return Original(model, call, outputs, about.but(max_tokens=most), prepare, tokenizer)


def _taken(made: Any, model: Any) -> Tensors:
    """Keep the tensors that a model reads. DistilBERT's tokenizer makes types that it does not."""
    read = inspect.signature(model.forward).parameters
    return {name: own for name, own in made.items() if name in read and torch.is_tensor(own)}


def _with_classes(about: Conversion, config: Any) -> Conversion:
    if about.task not in ("classification", "tagging"):
        return about
    problem = getattr(config, "problem_type", None)
    if config.num_labels == 1 or problem == "regression":
        return about.but(task="scoring" if config.num_labels == 1 else "regression")
    names = [str(config.id2label[number]) for number in range(config.num_labels)]
    are_made_up = names == [f"LABEL_{number}" for number in range(len(names))]
    each_alone = problem == "multi_label_classification"
    return about.but(classes=() if are_made_up else names, each_alone=each_alone)


def _with_images(
    job: Job, about: Conversion, is_timm: bool
) -> tuple[Conversion, Callable[[Any], Tensors]]:
    """Add the steps of a checkpoint's image processor, and return a function that calls it."""
    if not is_timm and not any(job.source.glob("*processor_config.json")):
        fix = "save its image processor in the same folder, with save_pretrained"
        raise Unconvertible("it has no preprocessor_config.json", fix)
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    options = {"trust_remote_code": job.trust.remote_code, "backend": "pil"}
    own = AutoImageProcessor.from_pretrained(job.source, **options)
    steps = _timm_steps(own.data_config) if is_timm else _processor_steps(own)
    return about.but(image=steps), lambda image: {
        "pixel_values": own(image, return_tensors="pt")["pixel_values"]
    }


def _timm_steps(data: dict[str, Any]) -> ImageSteps:
    height, width = (int(side / data["crop_pct"]) for side in data["input_size"][1:])
    resize = (height, width) if data["crop_mode"] == "squash" else (min(height, width),)
    resample = {"nearest": 0, "lanczos": 1, "bilinear": 2}.get(data["interpolation"], 3)
    return ImageSteps(data["mean"], data["std"], resize, resample, rounds_crop=True)


def _processor_steps(own: Any) -> ImageSteps:
    size, share = dict(own.size), getattr(own, "crop_pct", None)
    side = size.get("shortest_edge") or size["height"]
    resize = [side] if size.get("shortest_edge") else [side, size["width"]]
    if share and size.get("shortest_edge"):
        resize = [int(side / share)] if side < WARPED_FROM else [side, side]
    scale = 255 * (own.rescale_factor if own.do_rescale else 1)
    pair = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
    mean, std = ((torch.tensor(each, dtype=float).ravel() / scale).tolist() for each in pair)
    return ImageSteps(mean, std, resize, int(own.resample))
