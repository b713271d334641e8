"""Exports that cost no run: made from the runs that a release kept in tests/fixtures."""

import tarfile
from pathlib import Path

from autotune.ops.home import Home
from autotune.workflows.export import ExportOptions, TrialChoice, export


def kept_project(folder):
    """Unpack the studies plain, pipe and llm, with their store, and the old export live/m."""
    with tarfile.open(Path(__file__).parent / "fixtures" / "0002.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def exported(project, study, repository, alias=None, run=None, trial=None):
    options = ExportOptions(alias=alias, verify=False)
    home = Home(project / ".autotune")
    return export(study, repository, home, TrialChoice(run, trial), options).folder


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def outcomes(document):
    return {check["name"]: check["outcome"] for check in document["checks"]}


def differences(document):
    return {c["name"]: c["words"] for c in document["checks"] if c["outcome"] == "differs"}
