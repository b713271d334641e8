#!/usr/bin/env bash
# Packs autotune, the embedded Triton and their dependencies for a host with no network.
#   scripts/bundle.sh OUT.tar.xz [--python 3.12] [--have FILE] [--extra NAME]
# PYTHON names the interpreter that packs (3.11 or newer, with pip). See docs/offline.md.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
python="${PYTHON:-python3}"
if ! "$python" -c 'import pip, tomllib' 2>/dev/null; then
    echo "error: $python: this is not Python 3.11 or newer with pip" >&2
    echo "fix: set PYTHON to one that is" >&2
    exit 2
fi

# The packer's own two libraries go into a folder of their own if the interpreter lacks them.
tools="$(mktemp -d)"
trap 'rm -rf "$tools"' EXIT
if ! "$python" -c 'import charset_normalizer, packaging._parser' 2>/dev/null; then
    "$python" -m pip install --quiet --target "$tools" \
        --constraint "$root/constraints.txt" charset-normalizer 'packaging>=24' >&2
fi
PYTHONPATH="$root:$tools" "$python" -P -m scripts.bundle "$@"
