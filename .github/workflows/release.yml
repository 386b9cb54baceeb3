# Platform wheels that hold the engine. Checked with actionlint, and not yet run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-14, windows-2022]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
    steps:
      - run: git config --global core.symlinks true
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v4
        with:
          node-version: "24"
      - run: python -m pip install . wheel
      - name: Build the wheel
        run: python tools/platform_wheel.py
      - name: Chat from a clean environment
        run: |
          python -m venv "$RUNNER_TEMP/clean"
          programs=$(dirname "$(ls "$RUNNER_TEMP"/clean/*/activate)")
          "$programs/python" -m pip install dist/*.whl
          cd "$RUNNER_TEMP"
          "$programs/dspark" chat demo -p "What is the capital of France?" --temperature 0 </dev/null | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  attach:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
