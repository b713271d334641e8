#!/usr/bin/env bash
# Installs the programs that the tests run, where they are missing: Debian's with apt-get if this is
# root, and conda-forge's with micromamba into the environment. A test that lacks its program skips.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
tools="${VENV:-$root/.venv}/tools"
has() { PATH="$tools/bin:$PATH:/usr/sbin:$(echo /usr/lib/postgresql/*/bin | tr ' ' :)" command -v "$1" >/dev/null; }

debian=()
for pair in crontab:cron systemd-analyze:systemd chromium:chromium; do
    has "${pair%%:*}" || debian+=("${pair#*:}")
done
# Debian's also starts a server of its own, so conda-forge's comes first.
has initdb || has micromamba || debian+=(postgresql)
if [ "${#debian[@]}" -gt 0 ] && [ "$(id -u)" = 0 ] && has apt-get; then
    echo "Installing ${debian[*]}" >&2
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${debian[@]}" >/dev/null
fi

conda=()
for pair in initdb:postgresql actionlint:actionlint nginx:nginx docker-compose:docker-compose \
    'llama-server:llama.cpp=9222=cpu*'; do
    has "${pair%%:*}" || conda+=("${pair#*:}")
done
if [ "${#conda[@]}" -gt 0 ] && has micromamba; then
    echo "Installing ${conda[*]} into $tools" >&2
    [ -d "$tools/conda-meta" ] && verb=install || verb=create
    micromamba "$verb" --yes --quiet --prefix "$tools" --override-channels --channel conda-forge "${conda[@]}" >&2
fi
