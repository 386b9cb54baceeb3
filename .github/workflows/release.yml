# Platform wheels that hold the engine, and a first run from source. Checked with actionlint, and not yet run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  QUESTION: What is the capital of France?

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          # A wheel needs a glibc as new as the one that it was built with, and Debian 12's is older than the runner's.
          - { os: ubuntu-24.04, container: "python:3.11-bookworm" }
          - { os: ubuntu-24.04-arm, container: "python:3.11-bookworm" }
          - { os: macos-15 }
          - { os: windows-2025 }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        if: ${{ !matrix.container }}
        with:
          python-version: "3.11"
      - run: python -m pip install . wheel
      - name: Build the wheel
        run: python tools/platform_wheel.py
      - name: Chat from a clean environment, without the compiler's libraries on the PATH
        run: |
          python -m venv "$RUNNER_TEMP/clean"
          programs=$(dirname "$(ls "$RUNNER_TEMP"/clean/*/activate)")
          "$programs/python" -m pip install dist/*.whl
          cd "$RUNNER_TEMP"
          PATH="$programs" "$programs/dspark" chat demo -p "$QUESTION" --temperature 0 </dev/null | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  first-run:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, compiler: system }
          - { os: windows-2025, compiler: system }
          - { os: windows-2025, compiler: none }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - name: The README's command
        run: pipx install .
      - name: Chat
        env:
          COMPILER: ${{ matrix.compiler }}
        run: |
          dspark=$(command -v dspark)
          path=$PATH
          [ "$COMPILER" = system ] || path=$(dirname "$dspark")
          PATH="$path" "$dspark" chat demo -p "$QUESTION" --temperature 0 </dev/null | grep Paris

  attach:
    # The draft release gets the wheels that were built, even if another platform has failed.
    if: ${{ !cancelled() && github.ref_type == 'tag' }}
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
