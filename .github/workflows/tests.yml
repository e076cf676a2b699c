name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", tox: checks }
          - { python: "3.11", tox: slow }
          - { python: "3.11", tox: cuda }
          - { python: "3.10", tox: oldest }
          - { python: "3.13", tox: newest }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
        env:
          TOXENV: ${{ matrix.tox }}

  # Runs only where the repository variable GPU_RUNNER names a runner, and never for a fork's code.
  gpu:
    if: vars.GPU_RUNNER != '' && github.event_name != 'pull_request'
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: python3 -m venv .venv && .venv/bin/pip install '.[sanitizer]' numpy
      - run: .venv/bin/cudarepro doctor
      - run: .venv/bin/python tests/gpu/run.py --records=gpu-records --stop-after=4200
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: gpu-records
          path: gpu-records
