#!/usr/bin/env bash
# Installs autotune and runs the tests. Arguments go to pytest.
#   scripts/test.sh -m "not slow" -n2     the quick ones, which start no server
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # or each of the tests' processes would compile its imports anew
scripts/install-tools.sh &
tools=$!
scripts/install.sh "${EXTRAS:-dev}"
wait "$tools"
[ "${1:-}" != --install-only ] || exit 0
# Most of the time goes to models that sleep, so several files run at once. -n0 turns that off.
exec "${VENV:-.venv}/bin/python" -m pytest -n6 --dist=loadfile --no-loadscope-reorder "$@"
