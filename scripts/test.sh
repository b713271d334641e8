#!/usr/bin/env bash
# Installs autotune and runs the tests. Arguments go to pytest.
#   scripts/test.sh -m "not slow"     the quick ones, which start no server
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh dev
scripts/install-tools.sh
# Most of the time goes to models that sleep, so four files run at once. -n0 turns that off.
exec "${VENV:-.venv}/bin/python" -m pytest -n4 --dist=loadfile "$@"
