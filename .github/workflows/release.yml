# Platform wheels that hold the engine, a GPU backend and the chat app, and a first run from source.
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
          - { os: windows-11-arm }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        if: ${{ !matrix.container }}
        with:
          python-version: "3.12"
      - name: Node.js, for the chat app
        uses: actions/setup-node@v5
        with:
          node-version: 24
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
        with:
          init-shell: none
      - name: Vulkan's tools for Linux, where Debian 12's are too old
        if: runner.os == 'Linux'
        run: |
          # Apart, for the reason in .ci/gpu-tools.
          micromamba create --yes --prefix "$RUNNER_TEMP/shaderc" shaderc=2026.3 spirv-tools=2026.4
          micromamba create --yes --prefix "$RUNNER_TEMP/vulkan" libvulkan-headers=1.4.341.0 spirv-headers=1.4.350.0 libvulkan-loader
          echo "CMAKE_PREFIX_PATH=$RUNNER_TEMP/shaderc:$RUNNER_TEMP/vulkan" >> "$GITHUB_ENV"
      - name: Vulkan's tools for Windows
        if: runner.os == 'Windows' && runner.arch == 'X64'
        env:
          SDK: 1.4.357.0
        run: |
          cd "$RUNNER_TEMP"
          curl --fail --location --output sdk.exe "https://sdk.lunarg.com/sdk/download/$SDK/windows/vulkansdk-windows-X64-$SDK.exe"
          ./sdk.exe --root 'C:\VulkanSDK' --accept-licenses --default-answer --confirm-command install
          echo 'VULKAN_SDK=C:\VulkanSDK' >> "$GITHUB_ENV"
      - run: python -m pip install . wheel
      - name: Build the wheel
        run: python tools/platform_wheel.py
      - name: Chat from a clean environment, without the compiler's libraries on the PATH
        run: |
          python -m venv "$RUNNER_TEMP/clean"
          programs=$(cd "$RUNNER_TEMP"/clean && cd "$(dirname ./*/activate)" && pwd)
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
          - { os: windows-11-arm, compiler: none }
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
