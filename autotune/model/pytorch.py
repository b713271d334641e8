"""Inspects a PyTorch archive without loading it. Nothing is unpickled."""

import pickletools
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import BadInput

KINDS = {
    "compiled": r"aotinductor/",
    "exported": r"(?m)archive_format$|serialized_exported_program",
    "script": r"(?m)/constants\.pkl$",
}
DESCRIPTIONS = ("/data.pkl", "/constants.pkl", "_weights_config.json", "_constants_config.json")
# How TorchScript names a tensor's storage, and how an exported program numbers its type.
LOWER_PRECISIONS = {
    "int8": rb"QInt8Storage",
    "bf16": rb'BFloat16Storage|"dtype": 13\b',
    "fp16": rb'HalfStorage|"dtype": 6\b',
}
# The files that hold the graph, and a convolution as each kind of graph writes it.
GRAPH_FILES = re.compile(r"/code/.*\.py$|models/[^/]*\.json$|serialized_exported_program")
CONVOLUTION = re.compile(rb"(torch|aten)\._?conv(olution|[123]d|_transpose)")


@dataclass(frozen=True)
class Archive:
    kind: str  # script, exported or compiled
    precision: str | None  # the lowest among its weights, where that can be seen
    convolves: bool


def read_archive(path: Path) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            described = b"".join(archive.read(n) for n in names if n.endswith(DESCRIPTIONS))
            graph = b"".join(archive.read(name) for name in names if GRAPH_FILES.search(name))
    except zipfile.BadZipFile:
        names, described, graph = [], b"", b""
    kind = next((kind for kind, sign in KINDS.items() if re.search(sign, "\n".join(names))), None)
    if kind is None:
        fix = "save it with torch.jit.save or torch.export.save: torch.save keeps no graph"
        raise BadInput(path, "this is neither TorchScript nor a .pt2 archive", fix)
    if kind == "compiled":
        return Archive(kind, None, False)
    lower = (name for name, sign in LOWER_PRECISIONS.items() if re.search(sign, described))
    return Archive(kind, next(lower, "fp32"), bool(CONVOLUTION.search(graph)))


def script_result_type(path: Path) -> str:
    """Return the type that a TorchScript model's forward declares; empty if not found."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        # The first class that the pickle names is the model's own.
        steps = pickletools.genops(archive.read(f"{root}/data.pkl"))
        named = next((str(value) for step, value, _ in steps if step.name == "GLOBAL"), "")
        module, _, name = named.partition(" ")
        file = f"{root}/code/{module.replace('.', '/')}.py"
        code = archive.read(file).decode(errors="replace") if file in archive.namelist() else ""
    forward = re.search(rf"(?ms)^class {re.escape(name)}\(.*?def forward\(.*?\) -> (.*?):$", code)
    return forward[1] if forward else ""
