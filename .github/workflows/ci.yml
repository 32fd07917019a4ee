name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Take PyTorch's CPU build, which is gigabytes smaller
        run: |
          python -m venv .venv
          .venv/bin/pip install -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run

  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -c constraints.txt -e ".[onnxruntime,tinygrad]" hypothesis pytest
      - run: python -m pytest tests/program tests/judge tests/backends/test_worker.py tests/commands/test_conformance.py
      - run: opvet backends --check torch:cpu
      - name: Sweep, which may find faults (1) but must check something
        run: opvet sweep -b onnxruntime --time 30 || [ $? -eq 1 ]
      - run: python examples/convolution_with_many_channels.py
      - name: Metal and MPS, where the runner's virtual GPU lets them start (else 2)
        if: runner.os == 'macOS'
        run: |
          for backend in tinygrad:metal torch:mps; do
            status=0
            opvet backends --check "$backend" || status=$?
            if [ "$status" -eq 2 ]; then
              echo "::warning::$backend does not start on this runner, so it was not checked."
              continue
            fi
            [ "$status" -eq 0 ]
            opvet sweep -b "$backend" --time 60 || [ $? -eq 1 ]
          done
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: runs-${{ matrix.os }}
          path: opvet-runs
