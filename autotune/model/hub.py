"""Downloads a model that is named as hf://ORG/REPO[@REVISION]/FILE."""

import os
import re
from pathlib import Path

from autotune.errors import BadInput, require
from autotune.model.graph import read_graph


def fetch(source: str, place: str) -> tuple[Path, str, str]:
    """Download a model, and return its file, its repository's name and the commit it came from."""
    match = re.fullmatch(r"hf://([^/@]+/([^/@]+))(?:@([^/]+))?/(.+\.onnx)", source)
    if not match:
        fix = "write it like hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
        raise BadInput(place, f"'{source}' is not hf://ORG/REPO/FILE.onnx", fix)
    require("huggingface_hub", "hub", place)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    repository, name, revision, file = match.groups()

    def download(file: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except Exception as error:  # its own errors, its HTTP client's, and the file system's
            words = next((line for line in str(error).splitlines() if line), repr(error))
            fix = "check the names and the network; a private or gated model needs HF_TOKEN"
            raise BadInput(place, f"cannot fetch {file} of {repository}: {words}", fix) from None

    path = download(file, revision)
    commit = path.parents[len(Path(file).parts) - 1].name
    for weights in read_graph(path).external_files:
        download(str(Path(file).parent / weights), commit)
    return path, name, commit
