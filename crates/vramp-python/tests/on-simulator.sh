#!/usr/bin/env bash
# Usage: on-simulator.sh libsimulated_runtime.so COMMAND...
# Runs a command with the simulator in the place of CUDA's runtime and driver, and under vramp.
set -euo pipefail
runtime=$(realpath "$1")
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
ln -s "$runtime" "$folder/libcuda.so.1"
LD_PRELOAD=$runtime VRAMP_LIBRARY=$runtime LD_LIBRARY_PATH=$folder "${@:2}"
