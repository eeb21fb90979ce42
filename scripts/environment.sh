# Sourced by the other scripts. `use_environment [EXTRAS]` installs the checkout into a virtual environment,
# unless that is up to date, and puts it first on PATH. SAVEDMODEL_VENV moves it; PYTHON picks its Python.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SAVEDMODEL_VENV:-$root/.venv}

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "error: Python 3.11 or later is needed. Install it, or name it in PYTHON." >&2
    return 1
}

# Changes whenever installing again would: with the metadata, the kernels' sources or their builds.
fingerprint() {
    (cd "$root" && echo "$root" "$(cat setup.* ./*/*/*.[ch] | cksum)" ./*/*/*.so)
}

use_environment() {
    local extras=${1:-} python stamp
    if [ ! -x "$venv/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    export PATH="$venv/bin:$PATH"
    stamp="$venv/installed-${extras:-core}"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$(fingerprint)" ]; then
        echo "Installing savedmodel${extras:+[$extras]} into $venv" >&2
        python -m pip install --quiet --disable-pip-version-check --editable "$root${extras:+[$extras]}" >&2
        if [[ $extras == *oracles* ]]; then
            # Their own requirements would put a second, GPU build of TensorFlow over tensorflow-cpu.
            python -m pip install --quiet --disable-pip-version-check --no-deps \
                'tf-keras>=2.22,<2.23' tensorflow-serving-api >&2
        fi
        fingerprint >"$stamp"
    fi
}
