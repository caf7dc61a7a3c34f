#!/usr/bin/env bash
# Put CPU builds of llama.cpp and Ollama from conda-forge into FOLDER/bin, unless these versions are there already.
set -euo pipefail
mkdir -p "${1:?usage: programs.sh FOLDER}/bin"
cd "$1"

# Each gets an environment of its own: in a shared one, Ollama loads llama.cpp's libggml and crashes.
fetch() {
    local name=$1 version=$2 command=$3
    local home=$name-$version
    if [ ! -e "$home/.installed" ]; then
        command -v micromamba >/dev/null || { echo "error: install micromamba, which fetches $name" >&2; exit 1; }
        rm -rf "./$home"
        micromamba create --quiet --yes --prefix "$PWD/$home" --override-channels -c conda-forge "$name=$version=cpu*"
        touch "$home/.installed"
    fi
    (cd bin && ln -sf "../$home/bin/$command"* .)
}

fetch llama.cpp 9222 llama-
fetch ollama 0.24.0 ollama
