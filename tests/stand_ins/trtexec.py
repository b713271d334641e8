"""trtexec's checks of its flags and of a graph. Its "engine" is a record of the build, in JSON.

TENSORRT is the version as trtexec prints it, and CAPABILITY the GPU's, as in 89. A profile for
batches above MOST_BATCH runs out of memory.
"""

import json
import os
import re
import sys
from pathlib import Path

VERSION = int(os.environ.get("TENSORRT", 110100))
VALUED = {"onnx", "saveEngine", "timingCacheFile", "minShapes", "optShapes", "maxShapes"}
VALUED |= {"memPoolSize", "builderOptimizationLevel"}
SWITCHES = {"help", "stronglyTyped", "skipInference", "noTF32"}
REMOVED_IN_11 = {"fp16", "bf16", "int8", "fp8", "best"}


class Refused(Exception):
    pass


def check_qdq(model):
    """TensorRT's rules for explicit quantization. Returns the quantized types."""
    from onnx import TensorProto, numpy_helper

    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    allowed, types = {TensorProto.INT8: "int8", TensorProto.FLOAT8E4M3FN: "fp8"}, set()
    for node in model.graph.node:
        if node.domain or re.search("Integer|QLinear|DynamicQuantize", node.op_type):
            raise Refused(f"No importer registered for op: {node.op_type}")
        for bias in node.input[2:] if node.op_type in ("Conv", "Gemm") else ():
            if bias in makers and makers[bias].op_type == "DequantizeLinear":
                raise Refused(f"{node.name}: its bias is quantized")
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        if len(node.input) < 3 or constants[node.input[2]].data_type not in allowed:
            raise Refused(f"{node.name}: only INT8 and FP8 are supported, and not UINT8")
        scale, zero = (numpy_helper.to_array(constants[n]).astype(float) for n in node.input[1:])
        if zero.any():
            raise Refused(f"{node.name}: only symmetric quantization is supported")
        if not ((scale > 0) & (scale < float("inf"))).all():
            raise Refused(f"{node.name}: scale coefficients must all be positive")
        if node.op_type == "QuantizeLinear" and scale.size > 1 and node.input[0] not in constants:
            raise Refused(f"{node.name}: activations are quantized per tensor")
        types.add(allowed[constants[node.input[2]].data_type])
    return types


def check_shapes(model, flags):
    weights = {tensor.name for tensor in model.graph.initializer}
    declared = {
        value.name: [axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim]
        for value in model.graph.input
        if value.name not in weights
    }
    bounds = [flags.get(f"{bound}Shapes") for bound in ("min", "opt", "max")]
    if not any(bounds):
        return
    if not all(bounds):
        raise Refused("Must specify --minShapes, --optShapes and --maxShapes together")
    if not any(-1 in shape for shape in declared.values()):
        raise Refused("Static model does not take explicit shapes")
    parsed = []
    for bound in bounds:
        matches = [re.fullmatch(r"(?:'(.+)'|([^:]+)):(\d+(?:x\d+)*)", s) for s in bound.split(",")]
        if not all(matches):
            raise Refused(f"Invalid shapes: {bound}")
        parsed.append({m[1] or m[2]: list(map(int, m[3].split("x"))) for m in matches})
    for name in parsed[0]:
        if name not in declared:
            raise Refused(f'Cannot find input tensor with name "{name}" in the network inputs!')
        shapes = [declared[name], *(bound[name] for bound in parsed)]
        if len(set(map(len, shapes))) > 1 or not all(
            low <= best <= high and own in (-1, low) and own in (-1, high)
            for own, low, best, high in zip(*shapes, strict=True)
        ):
            raise Refused(f"The profile of {name} does not fit its dimensions")


def build(flags):
    import onnx

    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        raise Refused("Cuda failure: no CUDA-capable device is detected")
    try:
        # This finds the mixed types that a strongly typed network refuses.
        onnx.checker.check_model(flags["onnx"], full_check=True)
    except Exception as error:
        raise Refused(f"Failed to parse onnx file: {error}") from None
    model = onnx.load(flags["onnx"])
    halves = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
    types = check_qdq(model) | {halves.get(t.data_type) for t in model.graph.initializer} - {None}
    check_shapes(model, flags)
    batches = map(int, re.findall(r":(\d+)(?:x|,|$)", flags.get("maxShapes", "")))
    if max(batches, default=0) > float(os.environ.get("MOST_BATCH", "inf")):
        raise Refused("Error Code 2: OutOfMemory (Requested size was 94489280512 bytes.)")
    capability = int(os.environ.get("CAPABILITY", 90))
    if ("fp8" in types and capability < 89) or ("bf16" in types and capability < 80):
        raise Refused("this precision needs hardware that supports it")
    if "fp8" in flags and "int8" in flags:
        raise Refused("Invalid usage, fp8 and int8 aren't allowed to be enabled together.")
    if VERSION < 110000 and "stronglyTyped" not in flags and (missing := types - flags.keys()):
        raise Refused(f"{missing.pop()} precision has been set for a layer, but is not configured")
    timings = Path(flags["timingCacheFile"])
    earlier = timings.read_text() if timings.exists() else ""
    timings.write_text(earlier + "+")
    record = {"flags": flags, "types": sorted(types), "earlier_builds": len(earlier)}
    record["outputs"] = [output.name for output in model.graph.output]
    record["gpu"] = os.environ["CUDA_VISIBLE_DEVICES"]
    Path(flags["saveEngine"]).write_text(json.dumps(record))


def main():
    print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{VERSION}] [b1] # trtexec")
    flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in sys.argv[1:])
    try:
        for name in (
            flags.keys() - VALUED - SWITCHES - (REMOVED_IN_11 if VERSION < 110000 else set())
        ):
            raise Refused(f"Unknown option: --{name}")
        if "help" not in flags:
            build(flags)
    except Refused as error:
        sys.exit(f"[01/01/2026-00:00:00] [E] {error}\n&&&& FAILED TensorRT.trtexec")


if __name__ == "__main__":
    main()
