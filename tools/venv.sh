# Sourced by the other tools. `use_venv EXTRA` enters a virtual environment that has the project and that extra.
# `use_venv EXTRA lowest` enters one in which the project's own dependencies have the lowest versions that it declares.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_venv() {
    local venv="$root/.venv-$1${2:+-$2}"
    if ! cmp -s "$root/pyproject.toml" "$venv/installed.toml"; then
        echo "Installing into $venv" >&2
        local install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
        if [[ ${2:-} == lowest ]]; then
            "${PYTHON:-python3}" -m venv --clear "$venv" # or newer versions from before would stay
            "${install[@]}" uv >&2
            install=("$venv/bin/uv" pip install --quiet --python "$venv")
            "${install[@]}" --resolution lowest-direct --editable "$root[all]" >&2
        else
            "${PYTHON:-python3}" -m venv "$venv"
        fi
        "${install[@]}" --editable "$root[$1]" >&2
        cp "$root/pyproject.toml" "$venv/installed.toml"
    fi
    export PATH="$venv/bin:$PATH"
}
