# shellcheck shell=bash
# ./run.sh test, test-tpu, test-gpu and test-interop. run.sh reads this file, and lends it `setup` and `install`.

# The compilers take 700 MB and 6 GB, and the other programs gigabytes, so each gets an environment of its own.
setup_apart() {
    VENV=$HERE/.venv-$1
    PYTHON=${JAXCHAT_PYTHON:-$VENV/bin/python}
    setup
}

test_all() {
    setup
    install tests -r "$HERE/tests/requirements.txt"
    cd "$HERE" || exit
    "$PYTHON" -m ruff check .
    "$PYTHON" -m ruff format --check --quiet .
    "$PYTHON" -m mypy
    "$PYTHON" -m pytest -n 2 --dist worksteal "$@"
}

# unshare cuts the compilers off from the network.
test_compiled() {
    local chip=$1 extra=$2
    shift 2
    command -v unshare >/dev/null || fail "this compiler needs Linux, and its unshare command"
    setup_apart "$chip"
    install "$extra" "jax[$extra]==$(jax_version)"
    unshare --map-root-user --net "$PYTHON" "$HERE/tests/bench/$chip.py" "$@"
}

test_interop() {
    setup_apart interop
    local file wanted=("$(grep '^pytest==' "$HERE/tests/requirements.txt")")
    for file in "$HERE"/tests/interop/requirements-*.txt; do wanted+=(-r "$file"); done
    install interop "${wanted[@]}"
    "$HERE/tests/interop/programs.sh" "$VENV/programs"
    cd "$HERE" || exit
    PATH=$PATH:$VENV/programs/bin "$PYTHON" -m pytest -o testpaths=tests/interop "$@"
}

export JAX_PLATFORMS=cpu
case $COMMAND in
    test) test_all "$@" ;;
    test-tpu) test_compiled tpu tpu "$@" ;;
    test-gpu) test_compiled gpu cuda12 "$@" ;;
    test-interop) test_interop "$@" ;;
esac
