"""Runs PyTorch models. The runner casts one as it loads it, so only a compiled one is built."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.errors import BadInput, distribution
from autotune.model.conversion import PROGRAM
from autotune.model.pbtxt import ModelConfig
from autotune.model.pytorch import read_archive, script_result_type
from autotune.model.source import Model
from autotune.records import Config, Variant
from autotune.records.backends import INDUCTOR
from autotune.study.site import Site
from autotune.study.space import Knobs
from autotune.variants.backend import Backend, main_file

NATIVE, BUILD_IT = "Triton's PyTorch backend", "list your own under 'variants'"
UNCAST = "as_saved"  # the runner's word for leaving a model in its own precision
AOTI_NAME = re.compile(r"(INPUT|OUTPUT)__\d+|(ARGS|KWARGS|RESULT)(\[[^\]]+\])*")


class PyTorch(Backend):
    def open_file(self, model: Model, like: Model | None, place: str) -> Model:
        if like is None:
            fix = f"put it in a folder as 1/model{model.path.suffix}, with a config.pbtxt that does"
            raise BadInput(place, "a PyTorch file does not declare its inputs and outputs", fix)
        completed = _with_archive(model, model.path).completed(like.config)
        return replace(completed, is_given_a_batcher=False)

    def open_folder(self, model: Model, home: Path) -> Model:
        config = model.config
        if config.HasField("sequence_batching") or config.runtime.endswith(".py"):
            return super().open_folder(model, home)
        model = _with_archive(model, main_file(config, home, "model.pt", "model.pt2"))
        if model.torch == "script" and (home / PROGRAM).is_file():  # for the compiled variants
            model = replace(
                model, files=model.files | {f"{model.version}/{PROGRAM}": home / PROGRAM}
            )
        if not config.input or not config.output:
            place = model.path / "config.pbtxt"
            raise BadInput(place, "inputs or outputs are not declared", "list them in this file")
        return model

    def may_complete(self, model: Model) -> bool:
        return False

    def has_cuda(self) -> bool:
        return "+cpu" not in (distribution("torch") or ("", ""))[1]

    def as_given(self, variant: Variant, model: Model, site: Site) -> Variant:
        if _is_lowered(variant, model, site):
            return variant.but(provider=self.mixed_provider, precision="tf32")
        return variant

    def providers(
        self, asked: Knobs, model: Model, given: Variant, on_gpu: bool
    ) -> Sequence[str | None]:
        return [INDUCTOR if each else None for each in dict.fromkeys(asked.compiled or [False])]

    def takes(self, knob: str, variant: Variant, model: Model) -> bool:
        """A CUDA graph has fixed shapes, so any free axis must be one that padding can fill."""
        free = any(-1 in tensor.shape[1:] for tensor in (*model.inputs, *model.outputs))
        is_batched = model.config.max_batch_size > 0 and model.torch != "compiled"
        is_shaped = is_batched and bool(model.padding or not free)
        return variant.on_gpu and variant.runtime == "runner" and is_shaped

    def finish(self, folder: Path, variant: Variant, scratch: Path) -> None:
        if variant.provider == INDUCTOR:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
            from autotune.variants.inductor import compile_program

            compile_program((folder / PROGRAM).rename(scratch / PROGRAM), folder / PROGRAM, variant)
            (folder / "model.pt").unlink(missing_ok=True)
        elif (folder / "model.pt").exists():
            (folder / PROGRAM).unlink(missing_ok=True)

    def export_warnings(self, config: Config, served: ModelConfig, native: bool) -> Iterator[str]:
        if config.provider == INDUCTOR:
            device = "GPU" if config.on_gpu else "CPU"
            yield f"it loads only with the torch that compiled it, on this kind of {device}"
            yield "an index out of range, such as a token's id, may end its instance: check inputs"

    def obstacle(self, variant: Variant, model: Model, site: Site) -> str | None:
        precision = variant.precision
        if variant.provider == INDUCTOR:
            if not any(name.endswith(PROGRAM) for name in model.files):
                return f"TorchScript cannot be compiled: put its exported {PROGRAM} beside it"
            if not site.own_python or variant.runtime == "native":
                return "only the embedded server is known to have the torch that would compile it"
            if not shutil.which(os.environ.get("CXX", "g++")):
                return "compiling needs g++, or another C++ compiler in CXX"
        if precision in ("int8", "fp8"):
            return f"a PyTorch model is not converted to {precision}: {BUILD_IT}"
        if variant.runtime == "native" and precision != "fp32":
            return f"{NATIVE} has no precision to set: {BUILD_IT}"
        if not variant.on_gpu and precision != "fp32" and precision not in site.half_precisions:
            return f"this CPU has no {precision} arithmetic"
        if variant.runtime == "native" and _is_lowered(variant, model, site):
            return f"{NATIVE} cannot be kept from computing convolutions in tf32"
        return None

    def is_unchanged(self, variant: Variant, model: Model, site: Site) -> bool:
        is_plain = variant.precision == model.precision and variant.provider != INDUCTOR
        return is_plain and not _is_lowered(variant, model, site)

    def runner_precision(self, variant: Variant, as_given: bool) -> str | None:
        return UNCAST if as_given else variant.precision

    def name_native(self, config: ModelConfig, variant: Variant, file: str) -> None:
        if file == "model.pt2":
            config.platform = "torch_aoti"

    def native_obstacle(self, config: Config, file: Path, measured: ModelConfig) -> str | None:
        kind, precision = read_archive(file).kind, config.precision
        if config.cuda_graphs:
            return f"{NATIVE} captures no CUDA graphs"
        if kind == "exported":
            return f"{NATIVE} takes a .pt2 only once AOTInductor has compiled it"
        if measured.parameters["runner_precision"].string_value != UNCAST:
            if precision in ("fp32", "tf32"):
                return f"{NATIVE} cannot be told to compute all in {precision}"
            return f"the runner casts this model to {precision}, and the PyTorch backend cannot"
        if kind == "script":
            if re.search(r"Dict\[|List\[(?!str\])", result := script_result_type(file)):
                return f"it returns {result}, and {NATIVE} takes tensors or a tuple"
            return None
        if config.max_batch_size > 1:
            return f"{NATIVE} does not batch an AOTInductor package"
        for name in (tensor.name for tensor in (*measured.input, *measured.output)):
            if not AOTI_NAME.fullmatch(name):
                return f"that backend needs names like INPUT__0 or ARGS[0] here, not '{name}'"
        return None


def _is_lowered(variant: Variant, model: Model, site: Site) -> bool:
    """Say whether cuDNN would, unasked, compute this fp32 variant's convolutions in tf32."""
    lowers = model.convolves and variant.on_gpu and site.gpu is not None and site.gpu.has_tf32
    return lowers and variant.precision == "fp32"


def _with_archive(model: Model, path: Path) -> Model:
    archive = read_archive(path)
    if archive.kind == "compiled":
        model.config.platform = "torch_aoti"
    own = {f"{model.version}/model.{'pt' if archive.kind == 'script' else 'pt2'}": path}
    model = replace(model, files=model.files | own, torch=archive.kind)
    return replace(model, given_precision=archive.precision, convolves=archive.convolves)


BACKEND = PyTorch(
    "pytorch",
    reads="pytorch",
    platforms=("pytorch_libtorch", "torch_aoti"),
    suffixes=(".pt", ".pt2"),
    knobs={"cuda_graphs": (False, True)},
    lower_precisions={"cpu": ("bf16", "fp16"), "gpu": ("fp16", "bf16", "tf32")},
    threads_parameter="INTRA_OP_THREAD_COUNT",
    package="torch",
    extra="torch",
    cuda_fix="install a CUDA build of torch",
    mixed_provider="cudnn",
    sets_threads_once=True,
)
