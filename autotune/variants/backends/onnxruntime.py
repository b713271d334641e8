"""Runs ONNX models in ONNX Runtime: on the CPU, or through its CUDA or TensorRT provider."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.errors import BadInput, distribution, install_command
from autotune.model import pbtxt
from autotune.model.batch_axis import why_no_batch
from autotune.model.declared import NO_TENSOR
from autotune.model.graph import INTEGER_OPS, Graph, read_graph
from autotune.model.pbtxt import ModelConfig
from autotune.model.source import Model
from autotune.model.subgraphs import nodes
from autotune.records import Config, Variant
from autotune.study.site import Site
from autotune.study.space import Knobs
from autotune.variants import runner
from autotune.variants.backend import Backend, ShapeProfile, Unbuildable, main_file
from autotune.variants.profile import shapes_text

INTEGER_KERNELS = INTEGER_OPS | {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm"}
OBSTACLES = {
    (None, "fp16"): "ONNX Runtime's CPU provider would cast fp16 back and compute in fp32",
    (None, "bf16"): "ONNX Runtime's CPU provider has no bf16 kernels",
    ("cuda", "bf16"): "ONNX Runtime's CUDA provider lacks bf16 kernels for common operators",
    ("cuda", "int8"): "ONNX Runtime's CUDA provider would compute it in floats, or on the CPU",
    ("cuda", "fp8"): "ONNX Runtime's CUDA provider would compute it in floats, or on the CPU",
    ("tensorrt", "fp8"): "Triton cannot ask ONNX Runtime's TensorRT provider for fp8",
}
# The first Triton whose own backend might take the option for each provider and precision.
FIRST_RELEASES = {("cuda", "fp32"): (2, 47), ("tensorrt", "bf16"): (2, 65)}
DEFAULT_MAX_BATCH_SIZE = 4  # Triton's, for an ONNX model that can batch and states no limit


class OnnxRuntime(Backend):
    def open_file(self, model: Model, like: Model | None, place: str) -> Model:
        return _with_graph(model, model.path)

    def open_folder(self, model: Model, home: Path) -> Model:
        if model.config.HasField("sequence_batching"):  # the runner has no implicit state
            return super().open_folder(model, home)
        return _with_graph(model, main_file(model.config, home, "model.onnx"))

    def may_complete(self, model: Model) -> bool:
        return False

    def has_cuda(self) -> bool:
        return (distribution("onnxruntime") or [""])[0] == self.gpu_package

    def as_given(self, variant: Variant, model: Model, site: Site) -> Variant:
        if not model.graph:
            return variant
        tensorrt, cuda = (accelerator(model.config, name) for name in ("tensorrt", "cuda"))
        precision = variant.precision
        # Both providers compute an fp32 graph in TF32 where they can, unless told otherwise.
        if precision == "fp32":
            precision = (tensorrt or {}).get("precision_mode", "FP32").lower()
            exact = tensorrt is None and (cuda or {}).get("use_tf32") == "0"
            if precision == "fp32" and site.gpu and site.gpu.has_tf32 and not exact:
                precision = "tf32"
        return variant.but(provider="cuda" if tensorrt is None else "tensorrt", precision=precision)

    def notes(self, model: Model, given: Config) -> Iterator[str]:
        if given.runtime == "runner" and not given.on_gpu and given.precision == "fp16":
            yield "the model's weights are fp16, which ONNX Runtime widens to fp32 on a CPU"
        if given.on_gpu and (ignored := overwritten_cuda_options(model.config)):
            words = f"Triton overwrites the cuda accelerator's {', '.join(ignored)}"
            yield f"{words}: to have an effect, give them under 'parameters'"

    def providers(
        self, asked: Knobs, model: Model, given: Variant, on_gpu: bool
    ) -> Sequence[str | None]:
        return asked.provider or [given.provider or "cuda"] if model.graph and on_gpu else [None]

    def obstacle(self, variant: Variant, model: Model, site: Site) -> str | None:
        first = FIRST_RELEASES.get((str(variant.provider), str(variant.precision)))
        if first and variant.runtime == "native" and site.triton and site.triton < first:
            words = "Triton {}.{} is too old to be asked for it: use {}.{} or later"
            return words.format(*site.triton, *first)
        if variant.provider == "tensorrt":
            if model.graph and model.graph.classical:
                return f"TensorRT has no {model.graph.classical[0]} operator"
            if variant.precision == "fp32" and site.gpu and site.gpu.has_tf32:
                return "ONNX Runtime's TensorRT provider would compute it in tf32"
            if variant.quantization == "dynamic":
                return "TensorRT has no dynamic quantization"
        return OBSTACLES.get((variant.provider, str(variant.precision)))

    def needs_shapes(self, variant: Variant) -> bool:
        return variant.provider == "tensorrt"

    def finish(self, folder: Path, variant: Variant, scratch: Path) -> None:
        if variant.on_gpu:
            return
        import onnx

        optimized = scratch / "optimized.onnx"
        runner.onnxruntime_session(folder, 1, optimized)
        kernels = {node.op_type for node in nodes(onnx.load(optimized, load_external_data=False))}
        if variant.precision == "int8" and variant.quantization and not kernels & INTEGER_KERNELS:
            raise Unbuildable("ONNX Runtime has no int8 kernel for it, and would compute in fp32")

    def name_variant(
        self, config: ModelConfig, given: ModelConfig, variant: Variant, profile: ShapeProfile
    ) -> None:
        if not variant.provider:
            return
        options = accelerator(given, variant.provider) or {}
        if variant.provider == "cuda":
            options.pop("use_tf32", None)
            if variant.precision == "fp32":
                options["use_tf32"] = "0"
            if not options:  # it is the default provider, and an older Triton refuses its name
                return
        else:
            # The precision is in the graph as well, which is where TensorRT 11 takes it from.
            options["precision_mode"] = str(variant.precision).upper().replace("TF32", "FP32")
            options.pop("int8_calibration_table_name", None)  # it fails a graph with Q/DQ nodes
            # Without a profile, each new batch size would build an engine in the midst of a probe.
            options |= {f"trt_profile_{b}_shapes": shapes_text(s) for b, s in profile.items() if s}
        asked = config.optimization.execution_accelerators.gpu_execution_accelerator
        asked.add(name=variant.provider, parameters=options)

    def runner_reads(self, variant: Variant, path: str) -> bool:
        is_option = path.removeprefix("parameters.") in runner.CUDA_PARAMETERS
        return bool(variant.provider) and ("execution_accelerators" in path or is_option)

    def builds_as_it_loads(self, config: ModelConfig) -> bool:
        return accelerator(config, "tensorrt") is not None

    def lay_out_native(self, folder: Path) -> None:
        # Triton takes a model with external weights as a folder that is called model.onnx.
        if len(parts := list(folder.iterdir())) > 1:
            inner = folder / f"{folder.name}.gathered"
            inner.mkdir()
            for part in parts:
                part.rename(inner / part.name)
            inner.rename(folder / "model.onnx")


def accelerator(config: ModelConfig, name: str) -> dict[str, str] | None:
    """Return the parameters of one GPU provider, or None if the config does not ask for it."""
    asked = config.optimization.execution_accelerators.gpu_execution_accelerator
    return next((dict(entry.parameters) for entry in asked if entry.name == name), None)


def overwritten_cuda_options(config: ModelConfig) -> list[str]:
    """List the options of the config's cuda accelerator that have no effect there."""
    return [name for name in runner.CUDA_PARAMETERS if name in (accelerator(config, "cuda") or {})]


def _with_graph(model: Model, path: Path) -> Model:
    """Read a model's graph, and fill in its config as Triton's backend does when its inputs or
    its outputs are not declared. The runner needs this too, so no server is asked."""
    config, graph = model.config, read_graph(path)
    files = {"model.onnx": path} | {name: path.parent / name for name in graph.external_files}
    own = {f"{model.version}/{name}": file for name, file in files.items()}
    if missing := [name for name, file in files.items() if not file.is_file()]:
        raise BadInput(
            path, f"its weights are in {missing[0]}, which is missing", "put it beside it"
        )
    listed = {entry.name for entry in config.output}
    served = [tensor for tensor in graph.outputs if tensor.name in listed or not listed]
    graph = replace(graph, no_batch=why_no_batch(path, graph, served, config.max_batch_size > 0))
    model = replace(model, files=model.files | own, graph=graph)
    if config.input and config.output:
        return model
    notes = _unserved(graph, config, path)
    # Triton would fail a tensor that is declared with its batch axis. We serve it unbatched.
    ranks = {tensor.name: len(tensor.shape) for tensor in (*graph.inputs, *graph.outputs)}
    declared = (*config.input, *config.output)
    has_axis = any(len(t.dims) == ranks.get(t.name) and not t.HasField("reshape") for t in declared)
    by_default = not (graph.no_batch or config.max_batch_size or has_axis)
    if by_default:
        config.max_batch_size = DEFAULT_MAX_BATCH_SIZE
    if not graph.no_batch and config.max_batch_size > 1:
        config.dynamic_batching.SetInParent()
    for entries, found in ((config.input, graph.inputs), (config.output, graph.outputs)):
        if entries:
            continue
        for tensor in found:
            data_type = f"TYPE_{tensor.datatype.replace('BYTES', 'STRING')}"
            entry = entries.add(name=tensor.name, data_type=data_type)
            dims = tensor.shape[1:] if config.max_batch_size else tensor.shape or (1,)
            pbtxt.set_dims(entry, list(dims))
    return replace(model, has_default_batch=by_default, notes=(*model.notes, *notes))


def _unserved(graph: Graph, config: ModelConfig, path: Path) -> list[str]:
    """Return a note on each output that is passed over, since no config can be written for it.
    Raise where that leaves nothing to serve."""
    inputs = {} if config.input else graph.other_inputs
    outputs = {} if config.output else graph.other_outputs
    for name, datatype in (inputs | outputs).items():
        if datatype:
            fix = "put the model in a folder as 1/model.onnx, with a config.pbtxt that lists its"
            cause = f"the graph does not give the shape of '{name}'"
            raise BadInput(path, cause, f"{fix} inputs and outputs")
        if name in inputs or not graph.outputs:
            raise BadInput(path, f"'{name}' {NO_TENSOR}", "export it with a tensor in its place")
    fix = "for a scikit-learn model's probabilities, export it with zipmap off"
    return [f"the output '{name}' is passed over, since it {NO_TENSOR}: {fix}" for name in outputs]


BACKEND = OnnxRuntime(
    "onnxruntime",
    reads="onnxruntime",
    platforms=("onnxruntime_onnx",),
    suffixes=(".onnx",),
    lower_precisions={"cpu": ("int8", "bf16", "fp16"), "gpu": ("fp16", "int8", "fp8", "bf16")},
    threads_parameter="intra_op_thread_count",
    package="onnxruntime",
    gpu_package="onnxruntime-gpu",
    extra="embedded",
    cuda_fix="replace onnxruntime by its GPU build, since the two conflict; "
    + install_command("embedded-gpu"),
    takes_any_batch=True,
)
