#!/usr/bin/env bash
# Runs the tests that need a real GPU, and then a short study on it, within 9 minutes. What this
# machine lacks is skipped by name.
# PYTHON names an interpreter that has autotune and pytest. Without it, they go into .venv-gpu
# first, which is not counted in the time.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! timeout --kill-after=5 20 nvidia-smi -L; then
    echo "error: nvidia-smi finds no GPU. fix: run this on a machine that has one" >&2
    exit 2
fi
if [ -z "${PYTHON:-}" ]; then
    VENV=.venv-gpu scripts/install.sh embedded-gpu,torch,dev
    PYTHON=.venv-gpu/bin/python
fi
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
# The tests use no plugin, and those of a host's other packages can be slow or broken.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONUNBUFFERED=1
# Nothing is written beside the tests, since a bundle may be read-only.
HYPOTHESIS_STORAGE_DIRECTORY="$(mktemp -d)"
export HYPOTHESIS_STORAGE_DIRECTORY
trap 'rm -rf "$HYPOTHESIS_STORAGE_DIRECTORY"' EXIT
tests=(-m pytest -p no:cacheprovider -m gpu -v tests/test_gpu.py)

# Runs Python for at most that many seconds, and says so if it had to be stopped.
run_within() {
    local code=0
    timeout --signal=INT --kill-after=10 "$1" "$PYTHON" "${@:2}" </dev/null || code=$?
    if [ $code = 124 ]; then echo "error: stopped after $1 s: python ${*:2}" >&2; fi
    return $code
}

status=0
run_within 310 "${tests[@]}" || status=1
run_within 170 scripts/gpu_study.py || status=1
exit $status
