"""What most commands need and is slow to import. Each imports it late, so that --help is quick."""

from autotune.cli import output
from autotune.ops.home import find_home
from autotune.report import documents, markdown, tables
from autotune.study.reader import read_study

__all__ = ["documents", "find_home", "markdown", "output", "read_study", "tables"]
