#!/usr/bin/env bash
# Usage: scripts/test.sh [LANE [PYTEST_ARGUMENT...]]
#   quick    the default: tiny models, on current torch and transformers
#   lint     ruff, mypy and import-linter
#   current  quick, and the tests on real checkpoints
#   xla      Neuron's stack (torch 2.9, torch-xla 2.9, transformers 4.57): most of quick, and all that lowers
#   xla5     the graphs that need transformers 5, through that torch-xla
#   all      lint, current, xla and xla5
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh

lane=${1:-quick}
shift || true
case $lane in
quick)
    make_environment .venv test
    .venv/bin/pytest -n auto --maxprocesses 4 "$@"
    ;;
lint)
    make_environment .venv test,lint
    .venv/bin/ruff check .
    .venv/bin/ruff format --check .
    .venv/bin/mypy
    .venv/bin/lint-imports
    ;;
current)
    make_environment .venv test,ray,harness
    .venv/bin/pytest -n auto --maxprocesses 4 -m "not xla and not neuron" "$@"
    ;;
xla)
    make_environment .venv-xla test,xla,optimum "transformers==4.57.*"
    # These hardly touch transformers, and the current lane has them.
    elsewhere=(tests/{backends/cpu/test_instructions.py,deepconf,engine,sampling/test_acceptance.py} tests/drafters/test_{greedy,lookup,schedule}.py)
    .venv-xla/bin/pytest -n auto --maxprocesses 4 "${elsewhere[@]/#/--ignore=}" \
        -m "(xla or not (slow or checkpoint)) and not (neuron or transformers5 or ray or harness)" "$@"
    ;;
xla5)
    make_environment .venv-xla test,xla,optimum "transformers==4.57.*"
    layer_environment .venv-xla5 .venv-xla "transformers>=5,<6"
    .venv-xla5/bin/python -m pytest -n auto --maxprocesses 4 -m "xla and transformers5" "$@"
    ;;
all)
    for lane in lint current xla xla5; do scripts/test.sh $lane "$@"; done
    ;;
*)
    echo "Unknown lane '$lane': choose quick, lint, current, xla, xla5 or all." >&2
    exit 2
    ;;
esac
