#!/usr/bin/env bash
# Installs autotune and runs the quickstart. Arguments go to `autotune demo`.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
"$root/scripts/install.sh"
exec "${VENV:-$root/.venv}/bin/autotune" demo "$@"
