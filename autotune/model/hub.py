"""Recognises the names of Hugging Face repositories, and downloads their files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from autotune.errors import BadInput, described, require
from autotune.model.graph import read_graph

NAME = r"[A-Za-z0-9_][\w.-]*"
FORMS = (
    rf"hf://(?P<repository>{NAME}(?:/{NAME})?)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*))?",
    rf"https?://(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>{NAME}(?:/{NAME})??)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]*))?)?/?(?:[?#].*)?",
)
BARE = rf"(?P<repository>{NAME}/{NAME})(?:@(?P<revision>[^/]+))?(?P<path>)"
FILE_SUFFIX = r"\.(onnx|plan|engine|pt2?|json|ubj|txt|skops|joblib|pkl|pickle|gguf)$"


@dataclass(frozen=True)
class Repository:
    """A repository at a revision, and a file or a folder in it."""

    id: str
    revision: str | None
    path: str
    place: str  # where a study names it
    may_be_path: bool = False  # it was written with no scheme

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]

    def download(self, file: str, commit: str | None = None) -> Path | None:
        """Return a file's path in the hub's cache, or None if the repository has no such file."""
        with self._asking(file):
            from huggingface_hub import errors, hf_hub_download

            try:
                return Path(hf_hub_download(self.id, file, revision=commit or self.revision))
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):
                    raise
                return None

    def files(self, commit: str | None = None) -> list[str]:
        with self._asking():
            from huggingface_hub import model_info

            found = model_info(self.id, revision=commit or self.revision).siblings
            return [each.rfilename for each in found or ()]

    def missing(self, file: str, others: Sequence[str]) -> BadInput:
        """Return the error for a file that it lacks, with the names of others that would do."""
        named = ", ".join(f"hf://{self.id}/{name}" for name in others[:6])
        fix = f"name one of its ONNX files: {named}" if others else "name another repository"
        return BadInput(self.place, f"{self.id} has no {file}", fix)

    @contextmanager
    def _asking(self, file: str = "") -> Iterator[None]:
        require("huggingface_hub", "hub", self.place)
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        try:
            yield
        except Exception as error:  # its own errors, its HTTP client's, and the file system's
            raise BadInput(self.place, *self._explained(error, file)) from None

    def _explained(self, error: BaseException, file: str) -> tuple[str, str]:
        from huggingface_hub import errors

        # An answer that refuses a file comes wrapped in an error that blames the connection.
        answered = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(answered, "response", None), "status_code", None)
        token = "set HF_TOKEN to a token that may read it"
        if isinstance(answered, errors.GatedRepoError):
            return f"{self.id} is gated", f"accept its terms on its page, and {token}"
        if isinstance(answered, errors.RevisionNotFoundError):
            return f"{self.id} has no revision '{self.revision}'", "name a branch, tag or commit"
        if status in (401, 403, 404):
            at = f" at the revision '{self.revision}'" if self.revision else ""
            within = f", or no {file} in it" if self.path else ""
            cause = f"Hugging Face shows no repository {self.id}{at}{within} (HTTP {status})"
            path = ", or give a path from the study's folder" if self.may_be_path else ""
            cause += ", and there is no such file here" if self.may_be_path else ""
            return cause, f"correct the name{path}; if it is private, {token}"
        if status:
            return f"Hugging Face answered HTTP {status} for {self.id}", "try again later"
        if isinstance(error, errors.LocalEntryNotFoundError):
            cause = f"Hugging Face cannot be reached, and {self.id} is not in its cache here"
            return cause, "check the network, HF_ENDPOINT and HF_HUB_OFFLINE; or give a local copy"
        cause = f"cannot fetch {self.id}: {described(error)[:300]}"
        return cause, "check the network, and the free space under HF_HOME"


def repository_of(source: str, folder: Path, place: str) -> Repository | None:
    """Return the repository that a source names, or None if it is a path. ORG/REPO is a path where
    the study's folder holds ORG, or where it ends like a model's file."""
    forms = list(FORMS)
    is_local = os.path.lexists(folder / source.partition("/")[0]) or re.search(FILE_SUFFIX, source)
    forms += [] if is_local else [BARE]
    for form in forms:
        if found := re.fullmatch(form, source.strip(), re.ASCII):
            revision, path = (unquote(found[key] or "") for key in ("revision", "path"))
            return Repository(
                found["repository"], revision or None, path.strip("/"), place, form == BARE
            )
    if "://" in source:
        fix = "write ORG/REPO, its page's URL, or hf://ORG/REPO[@REVISION][/FILE.onnx]"
        raise BadInput(place, f"'{source}' names no repository of Hugging Face", fix)
    return None


def commit_of(path: Path, file: str) -> str:
    """Return the commit of a file that lies in the hub's cache."""
    return path.parents[len(Path(file).parts) - 1].name


def fetch(repository: Repository) -> tuple[Path, str]:
    """Download one file, with any weights that it names, and return its path and its commit."""
    file = repository.path
    if (path := repository.download(file)) is None:
        raise repository.missing(file, [n for n in repository.files() if n.endswith(".onnx")])
    commit = commit_of(path, file)
    for weights in read_graph(path).external_files if file.endswith(".onnx") else ():
        repository.download(str(Path(file).parent / weights), commit)
    return path, commit
