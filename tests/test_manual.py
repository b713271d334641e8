"""The manual fits the product. scripts/check_manual.py runs its commands for real."""

import inspect
import re
import runpy
import shlex
from functools import cache
from pathlib import Path

import pytest
from typer.main import get_command

import autotune
from autotune.cli.commands import app
from autotune.load.evidence import fewest_requests
from autotune.study.reader import read_study
from scripts.check_manual import PAGES, anchor, blocks_of, commands_of, run

ROOT = Path(__file__).parents[1]
MANUAL = [*PAGES, "choosing", "troubleshooting", "api"]


def text_of(page):
    return (ROOT / "docs" / f"{page}.md").read_text()


def parse(line):
    """Raise unless the real command line accepts these words."""
    _, name, *arguments = shlex.split(line, comments=True)
    get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_studies_are_read(page, tmp_path):
    for block in blocks_of(page):
        if block.file:
            (tmp_path / block.file).write_text(block.text)
    studies = {path.name for path in tmp_path.glob("*.yaml")}
    assert len(studies) == sum(block.language == "yaml" for block in blocks_of(page)) > 0
    for name in studies:
        assert read_study(tmp_path / name).study.server.launch == "embedded"

    commands = commands_of(page, []).replace("\\\n", "")
    assert set(re.findall(r"^autotune run (\S+)", commands, re.MULTILINE)) == studies
    for line in re.findall(r"^autotune .*", commands, re.MULTILINE):
        parse(line)
    samples = runpy.run_path(str(ROOT / "docs" / "examples" / "sample_data.py"))["SAMPLES"]
    assert set(re.findall(r"sample_data\.py (\w+)", commands)) <= set(samples)
    for path in re.findall(r"python \.\./(\S+)", commands):
        assert (ROOT / path).is_file()


def test_a_flag_that_does_not_exist_is_caught():
    with pytest.raises(Exception, match="No such option"):
        parse("autotune run s.yaml --quickly")


def test_the_script_stops_at_the_first_command_that_fails(tmp_path):
    assert run("touch before\n(exit 3)\ntouch after\n", [], tmp_path) == 3
    assert (tmp_path / "before").exists() and not (tmp_path / "after").exists()


def test_one_recipe_runs_with_its_set_up_and_no_installation():
    commands = commands_of("recipes", ["tables"])
    assert commands.startswith("mkdir") and "install.sh" not in commands
    assert re.findall(r"autotune run (\S+)", commands) == ["tumours.yaml"]


@cache
def source():
    """The package's code, with each string that is written over several lines joined."""
    code = "".join(path.read_text() for path in (ROOT / "autotune").rglob("*.py"))
    return re.sub(r'"\n\s*f?"', "", re.sub(r'(?s)""".*?"""', "", code))


def test_each_quoted_message_is_in_the_source():
    cells = re.findall(r"^\| (`.*?`) \|", text_of("troubleshooting"), re.MULTILINE)
    messages = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    assert len(messages) > 30
    assert [m for m in messages if not all(p.strip() in source() for p in m.split("…"))] == []


@pytest.mark.parametrize("page", MANUAL)
def test_links_lead_somewhere(page):
    for path, section in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        text = (ROOT / "docs" / (path or f"{page}.md")).read_text()
        headings = map(anchor, re.findall(r"^#+ (.*)", text, re.MULTILINE))
        assert not section or section in headings, f"{path}#{section}"


def test_the_api_page_has_each_name_with_its_arguments():
    names = {name: getattr(autotune, name) for name in autotune.__all__}
    for kind in (names.pop("Study"), names.pop("Result")):
        public = (name for name in vars(kind) if not name.startswith("_"))
        names |= {f"{kind.__name__}.{name}": getattr(kind, name) for name in public}
    for name, value in names.items():
        if inspect.isfunction(value):
            own = inspect.signature(value).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in own if p.name != "self"]
            name += str(inspect.Signature(bare))
        assert f"`{name}`" in text_of("api")


def test_the_requests_that_prove_a_percentile():
    stated = re.findall(r"^\| `p(\d+)_ms` \| (\d+) \|", text_of("choosing"), re.MULTILINE)
    assert stated == [(p, str(fewest_requests(int(p) / 100))) for p in ("90", "95", "99")]
