name: Versions

# Tries the newest release of each framework, so that we learn of a break before users do.
on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    strategy:
      fail-fast: false
      matrix:
        include:
          - package: jax
            tests: tests/python --ignore tests/python/adapters/torch --ignore tests/python/ptx
          - package: triton
            tests: tests/python/adapters/triton
          # It brings the Triton that it goes with.
          - package: torch
            tests: tests/python/adapters/torch tests/python/adapters/triton
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/setup test
      - run: .venv/bin/pip install --no-cache-dir --upgrade ${{ matrix.package }}
      # Tests of what a release lacks have to skip.
      - run: CI=false .venv/bin/pytest --quiet --numprocesses auto ${{ matrix.tests }}

  between:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/test-older 0.11.2
