name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - {lane: lint, python: "3.11"}
          - {lane: current, python: "3.12"}
          - {lane: xla, python: "3.10"}
          - {lane: xla5, python: "3.11"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: checkpoints-${{ matrix.lane }}
      # Ray's test runs in a network namespace, which Ubuntu otherwise keeps from ordinary users.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test.sh ${{ matrix.lane }}
