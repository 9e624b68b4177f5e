name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # No runner has a GPU. Linux gets lavapipe from scripts/setup, Windows has WARP, and macOS a virtual Metal device.
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('tests/**/*pretrained*.py') }}
      - run: scripts/test
        shell: bash
        env:
          PYTHON: python

  newest-executorch:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y mesa-vulkan-drivers
      - run: pip install ".[export]" "executorch>=1.6" hypothesis pytest pytest-xdist
      - run: pytest -q -n auto -m "" tests/ops
