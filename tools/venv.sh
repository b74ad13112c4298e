# Sourced by the other tools. `use_venv EXTRA` enters a virtual environment that has the project and that extra.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_venv() {
    local venv="$root/.venv-$1"
    if ! cmp -s "$root/pyproject.toml" "$venv/installed.toml"; then
        echo "Installing into $venv" >&2
        "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root[$1]" >&2
        cp "$root/pyproject.toml" "$venv/installed.toml"
    fi
    export PATH="$venv/bin:$PATH"
}
