# Sourced by the bundle's commands, which set `bundle` to its folder. It chooses the interpreter,
# and puts the bundle's packages before the host's for it and all its children.

refuse() {
    printf 'error: %s\nfix: %s\n' "$1" "$2" >&2
    exit 2
}

# Exits with 2 after naming all that the host lacks. Arguments are further modules to look for.
check_host() {
    "$PYTHON" "$bundle/checkout/scripts/bundle/host_check.py" "$bundle" "$@" </dev/null
}

if [[ "$bundle" == *:* ]]; then
    refuse "$bundle: Python cannot import from a path with a colon" "move the bundle to another folder"
fi

wanted="$(<"$bundle/python-version")"
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    is_wanted="import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$wanted')"
    if ! python3 -c "$is_wanted" 2>/dev/null && command -v "python$wanted" >/dev/null; then
        PYTHON="python$wanted"
    fi
fi
# Its full path, since a command may change folder. Links stay, or a virtual environment is lost.
ask='import sys; sys.version_info >= (3, 8) and sys.stdout.write(sys.executable)'
found="$("$PYTHON" -c "$ask" </dev/null 2>/dev/null)" || true
if [ ! -x "$found" ]; then
    refuse "$PYTHON: there is no such program, or it is not Python $wanted" \
        "set PYTHON to a Python $wanted"
fi

export PYTHON="$found" AUTOTUNE_BUNDLE="$bundle"
export PYTHONPATH="$bundle/packages${PYTHONPATH:+:$PYTHONPATH}"
