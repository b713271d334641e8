"""What a PyTorch archive shows of itself without being loaded. Nothing is unpickled."""

import re
import zipfile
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


def read_archive(path: Path) -> tuple[str, str | None]:
    """Its kind, and the lowest precision among its weights where that can be seen."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            described = b"".join(archive.read(n) for n in names if n.endswith(DESCRIPTIONS))
    except zipfile.BadZipFile:
        names, described = [], b""
    kind = next((kind for kind, sign in KINDS.items() if re.search(sign, "\n".join(names))), None)
    if kind is None:
        fix = "save it with torch.jit.save or torch.export.save: torch.save keeps no graph"
        raise BadInput(path, "this is neither TorchScript nor a .pt2 archive", fix)
    lower = (name for name, sign in LOWER_PRECISIONS.items() if re.search(sign, described))
    return kind, None if kind == "compiled" else next(lower, "fp32")
