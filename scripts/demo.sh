#!/usr/bin/env bash
# Compiles SmolLM2-135M-Instruct for the CPU and streams its answer. Usage: scripts/demo.sh [PROMPT [FLAG...]]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
make_environment .venv ""
exec .venv/bin/nxd-generation generate HuggingFaceTB/SmolLM2-135M-Instruct --backend cpu --sequence_length 1024 \
    --prompt "${1:-Why is the sky blue?}" "${@:2}"
