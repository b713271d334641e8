#!/usr/bin/env bash
# Runs the tests that need a real GPU, and then a short study on it, within 8 minutes. What this
# machine lacks is skipped by name.
# PYTHON names an interpreter that has autotune and pytest. Without it, they go into .venv-gpu
# first, which is not counted in the time.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! nvidia-smi -L; then
    echo "error: nvidia-smi finds no GPU. fix: run this on a machine that has one" >&2
    exit 2
fi
if [ -z "${PYTHON:-}" ]; then
    VENV=.venv-gpu scripts/install.sh embedded-gpu,torch,dev
    PYTHON=.venv-gpu/bin/python
fi
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
status=0
timeout --signal=INT --kill-after=10 310 "$PYTHON" -m pytest -m gpu -v tests/test_gpu.py || status=1
timeout --signal=INT --kill-after=10 140 "$PYTHON" scripts/gpu_study.py || status=1
exit $status
