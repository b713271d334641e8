#!/usr/bin/env bash
# Makes or updates the project's virtual environment, at the versions in constraints.txt.
#   scripts/install.sh [EXTRAS]     for example: scripts/install.sh dev,banking77
# PYTHON names the interpreter (3.11 to 3.13), and VENV the folder (.venv).
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${VENV:-$root/.venv}"
extras="openvino,hub,data,metrics${1:+,$1}"
[[ "$extras" == *embedded-gpu* ]] || extras="embedded,$extras"

stamp="$venv/.installed-$({ cat "$root"/{pyproject.toml,constraints.txt}; echo "$root $extras"; } |
    sha256sum | cut -c1-16)"
[ -e "$stamp" ] && exit 0

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    supported='import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
    python=""
    for candidate in ${PYTHON:-python3 python3.12 python3.11 python3.13}; do
        if "$candidate" -c "$supported" 2>/dev/null; then python="$candidate"; break; fi
    done
    if [ -z "$python" ]; then
        echo "error: there is no Python 3.11 to 3.13 here. fix: install one, or name it in PYTHON" >&2
        exit 2
    fi
    "$python" -m venv "$venv"
fi

echo "Installing autotune into $venv" >&2
install=("$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt")
# Compiling every module takes longer than the install, and Python caches those that it imports.
[ -n "${PYTHONDONTWRITEBYTECODE:-}" ] || install+=(--no-compile)
"${install[@]}" --editable "$root[$extras]" >&2
# On Python 3.13 the extra leaves this out: it asks for numpy 1, which has no wheel there. Only
# its server binary is used, and that works under numpy 2.
"${install[@]}" --no-deps --no-warn-conflicts nvidia-pytriton >&2
touch "$stamp"
