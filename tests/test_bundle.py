"""The offline bundle: reading a freeze, choosing packages, checking the host, and serving."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from autotune.errors import BadInput, install_command
from autotune.serving import wheel
from scripts.bundle.__main__ import make_bundle, read_requirements
from scripts.bundle.freeze import read_freeze
from scripts.bundle.host_check import host_problems
from scripts.bundle.selection import Wheel, select
from tests.models import known_data, known_model, write_study

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sysconfig.get_python_version()
FREEZE = """\
# made by José
--extra-index-url https://example.invalid/simple
Ml_Dtypes==0.5.1
torch==2.11.0+cu130  # with CUDA

zope.interface
numpy @ file:///croot/numpy_1708638617955/work
scipy @ file:///wheels/scipy-1.16.0%2Bmkl-cp312-cp312-linux_x86_64.whl#sha256=ab
## The following requirements were added by pip freeze:
-e git+https://example.invalid/mine.git@abc#egg=mine
python-apt===2.4.0-ubuntu.x
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_freeze_is_read_as_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "freeze.txt").write_text(FREEZE, encoding=encoding, newline=newline)
    assert read_freeze(tmp_path / "freeze.txt") == {
        "ml-dtypes": Version("0.5.1"),
        "torch": Version("2.11.0+cu130"),
        "zope-interface": None,
        "numpy": None,
        "scipy": Version("1.16.0+mkl"),
        "python-apt": None,
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Package    Version", "not a line of pip freeze"),
        ("numpy=2.5.2=py312h1", "not a line of pip freeze"),
        ("-r other.txt", "not a line of pip freeze"),
        ("numpy>=2", "what is wanted"),
        ("numpy==2.*", "what is wanted"),
        ("Rich==14.0", "both 13.0 and 14.0"),
    ],
)
def test_a_line_that_no_freeze_has_is_refused(tmp_path, line, cause):
    (tmp_path / "freeze.txt").write_text(f"rich==13.0\n{line}\n")
    with pytest.raises(BadInput, match=f"freeze.txt:2: .*{cause}"):
        read_freeze(tmp_path / "freeze.txt")


@pytest.mark.parametrize(
    ("archive", "freeze", "extra", "words"),
    [
        ("b.zip", None, "hub", "a bundle is a .tar.xz"),
        ("none/b.tar.xz", None, "hub", "no such folder"),
        ("b.tar.xz", Path("none.txt"), "hub", "none.txt: No such file"),
        ("b.tar.xz", Path(os.devnull), "hub", "it lists no package"),
        ("b.tar.xz", None, "postgress", "did you mean 'postgres'"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, archive, freeze, extra, words):
    with pytest.raises(BadInput, match=words):
        make_bundle(tmp_path / archive, "3.12", freeze, [extra])


INDEX = {
    "client": (
        "2.0",
        "numpy>=1.20",
        "ml-dtypes<=0.5.4",
        "grpcio>=1.81; extra == 'grpc'",
        "gevent; extra == 'http'",
        "backport; python_version < '3.12'",
        "forward; python_version >= '3.12'",
    ),
    "grpcio": ("1.86", "six"),
    "nvidia-pytriton": ("0.7.0", "numpy<2"),
    "numpy": ("1.26.4",),
    "ml-dtypes": ("0.5.4",),
    **dict.fromkeys(("six", "gevent", "backport", "forward", "onnxruntime"), ("1.0",)),
}


def resolve_as_python_311(requirements):
    """Resolves in INDEX as pip would under Python 3.11, which never wants `forward` by itself."""
    names = INDEX.keys() - {"forward"} | {each.name for each in requirements}
    return {
        name: Wheel(Path(name), Version(INDEX[name][0]), tuple(map(Requirement, INDEX[name][1:])))
        for name in names
    }


def chosen(wanted, have, python="3.11"):
    freeze = {name: text and Version(text) for name, text in have.items()}
    selection = select(list(map(Requirement, wanted)), freeze, python, resolve_as_python_311)
    return set(selection.packed), {name: str(each) for name, each in selection.from_host.items()}


def test_a_bare_host_gets_all_that_its_own_python_needs():
    always = {"client", "numpy", "ml-dtypes", "grpcio", "six"}
    assert chosen(["client[grpc]"], {}) == (always | {"backport"}, {})
    assert chosen(["client[grpc]"], {}, "3.12") == (always | {"forward"}, {})


@pytest.mark.parametrize(
    ("grpcio", "is_packed"), [("1.81.0", False), ("1.82.0rc1", False), ("1.80", True), (None, True)]
)
def test_a_package_is_packed_unless_the_hosts_version_will_do(grpcio, is_packed):
    have = {"grpcio": grpcio, "numpy": None, "ml-dtypes": "0.5.1", "backport": "1", "client": "2"}
    packed, from_host = chosen(["client[grpc]"], have)
    assert packed == ({"client", "grpcio", "six"} if is_packed else {"client"})
    assert from_host["numpy"] == ">=1.20" and ("grpcio" in from_host) != is_packed


def test_a_version_that_one_requirement_refuses_is_packed_for_all():
    packed, from_host = chosen(["ml-dtypes>=0.5", "client"], {"ml-dtypes": "0.7.0"})
    assert "ml-dtypes" in packed and "ml-dtypes" not in from_host


def test_the_hosts_numpy_torch_and_gpu_onnx_runtime_are_not_hidden():
    wanted = ["nvidia-pytriton", "numpy>=1.26", "onnxruntime>=1", "torch>=2.6"]
    assert chosen(wanted, {"numpy": "2.5.2", "onnxruntime-gpu": "1.30"}) == (
        {"nvidia-pytriton"},
        {"numpy": ">=1.26", "onnxruntime-gpu": ">=1", "torch": ">=2.6"},
    )


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_every_python_gets_triton_and_onnx_runtime(python):
    assert {"nvidia-pytriton", "onnxruntime"} <= {r.name for r in read_requirements([], python)}


def causes(also=(), **manifest):
    fits = {"python": PYTHON, "machine": platform.machine(), "from_host": {"numpy": ">=1.26"}}
    return [problem.cause for problem in host_problems(fits | manifest, also)]


def test_the_host_check_names_everything_at_once(monkeypatch):
    assert causes(["pytest"]) == []
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    absent, old, also, glibc = causes(["nor_this"], from_host={"no-such": "", "numpy": ">=99"})
    assert "no-such" in absent and "nor_this" in also and "has glibc 2.31" in glibc
    assert old == f"numpy is at {version('numpy')}, and the bundle needs numpy>=99"
    python, glibc = causes(python="3.12" if PYTHON == "3.11" else "3.11")
    assert f"this is Python {platform.python_version()}" in python and "2.35" in glibc


def test_missing_libraries_are_named_before_a_server_starts(tmp_path, monkeypatch):
    """The real stub, with the names of two libraries changed to ones that no system has."""
    real, root = wheel.find_server(), tmp_path / "pytriton" / "tritonserver"
    stub = Path("python_backend_stubs", PYTHON, "triton_python_backend_stub")
    (root / stub).parent.mkdir(parents=True)
    for name in ("bin", "backends"):
        (root / name).symlink_to(real / name)
    (tmp_path / "nvidia_pytriton.libs").symlink_to(real.parents[1] / "nvidia_pytriton.libs")
    program = (real / stub).read_bytes().replace(b"libpython3", b"libpython9")
    (root / stub).write_bytes(program.replace(b"GLIBCXX_3.4.21", b"GLIBCXX_3.4.99"))
    monkeypatch.setattr(wheel, "server_folder", lambda: root)
    with pytest.raises(BadInput, match="may not be run"):
        wheel.find_server()
    (root / stub).chmod(0o755)
    with pytest.raises(BadInput, match=r"needs libpython9\S+, which is missing.*GLIBCXX_3.4.99"):
        wheel.find_server()


def test_advice_in_a_bundle_needs_no_pip(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_BUNDLE", "/somewhere")
    assert "--extra data" in install_command("data") and "PYTHON" in install_command("torch")


@pytest.mark.slow
def test_a_bundle_serves_a_model_with_its_own_packages(tmp_path):
    """The freeze is this environment's, less Triton and with an old hpack, so both are packed."""
    freeze = subprocess.check_output([sys.executable, "-m", "pip", "list", "--format=freeze"])
    lines = [x for x in freeze.decode().splitlines() if not x.startswith("hpack")]
    lines = [x for x in lines if "pytriton" not in x]
    (tmp_path / "freeze.txt").write_text("\n".join([*lines, "hpack==3.0.0"]))
    environment = os.environ | {"PYTHON": sys.executable, "XZ_OPT": "-0 -T2", "PYTHONPATH": ""}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    pack = [ROOT / "scripts" / "bundle.sh", "b.tar.xz", "--python", PYTHON, "--have", "freeze.txt"]
    done = subprocess.run(pack, **options)
    assert done.returncode == 0, done.stderr

    bundle = tmp_path / "my tools é" / "autotune-bundle"
    bundle.parent.mkdir()
    subprocess.run(["tar", "-xf", tmp_path / "b.tar.xz", "-C", bundle.parent], check=True)
    manifest = json.loads((bundle / "bundle.json").read_text())
    assert {"hpack", "nvidia-pytriton"} <= manifest["packed"].keys()
    assert "numpy" in manifest["from_host"] and not (bundle / "packages" / "numpy").exists()

    # The model notes which server runs it, and where it finds a package that the host has too.
    model = known_model(tmp_path / "m") / "1" / "model.py"
    model.write_text(
        f"{model.read_text()}\nimport os, hpack\nwith open('{tmp_path}/seen', 'wb') as seen:\n"
        "    for path in ('/proc/self/exe', hpack.__file__):\n"
        "        seen.write(os.fsencode(os.path.realpath(path) + '\\n'))\n"
    )
    known_data(tmp_path / "eval.npz")
    quality = {"data": "eval.npz", "labels": "label"}
    write_study(tmp_path / "s.yaml", model="m", target={"p99_ms": 1000}, quality=quality)
    (tmp_path / "link").symlink_to(bundle / "autotune")
    done = subprocess.run([tmp_path / "link", "check", "s.yaml"], **options)
    assert done.returncode == 0, done.stderr
    seen = (tmp_path / "seen").read_text(encoding="utf-8").splitlines()
    assert [Path(path).is_relative_to(bundle.resolve()) for path in seen] == [True, True]

    manifest["from_host"]["no-such"] = ""
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    done = subprocess.run([bundle / "gpu-check"], **options)
    assert done.returncode == 2 and "leaves no-such to the host" in done.stderr
    shutil.rmtree(bundle)  # pytest keeps its last folders, and this one is large
