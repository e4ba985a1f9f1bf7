#!/bin/sh
# Creates .venv with the Python of .python-version, unless it has that Python and pip already.
# The variable PYTHON names another interpreter, of that version or a later one.
set -eu
version=$(cat .python-version)

# Arguments: an interpreter, an operator that compares its version with $version, and a required module.
is_usable() {
    "$1" -c "import sys, $3; sys.exit(not sys.version_info[:2] $2 (${version%.*}, ${version#*.}))" \
        2>/dev/null
}

if [ -n "${PYTHON:-}" ]; then
    if ! is_usable "$PYTHON" ">=" venv; then
        echo "PYTHON=$PYTHON is not Python $version or later. Set PYTHON to one that is, or unset it." >&2
        exit 1
    fi
    if ! is_usable .venv/bin/python ">=" pip ||
        [ "$(.venv/bin/python -V)" != "$("$PYTHON" -V)" ]; then
        "$PYTHON" -m venv --clear .venv
    fi
    exit
fi

# Keep a .venv of a later Python only if the installation succeeded in it.
if is_usable .venv/bin/python == pip || { [ -e .venv/installed ] && is_usable .venv/bin/python ">" pip; }; then
    exit
fi

for candidate in \
    "python$version" \
    python3 \
    "$(PYENV_VERSION=$version pyenv which python3 2>/dev/null || true)" \
    "$(uv python find --system "$version" 2>/dev/null || true)"; do
    if is_usable "$candidate" == venv; then
        exec "$candidate" -m venv --clear .venv
    fi
done
echo "repjax needs Python $version: run \`uv python install $version\` or \`pyenv install $version\`," \
    "or name it, as in \`make demo PYTHON=/path/to/python$version\`." >&2
exit 1
