name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
    inputs:
      pre_release:
        description: Run on torch's newest pre-release, as the weekly run does
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  PIP_NO_CACHE_DIR: "1"  # torch's CUDA libraries would be on the disk twice
  # It must be a CUDA build, since the tests compile the kernels with the NVRTC that torch brings.
  PRE_RELEASE_INDEX: https://download.pytorch.org/whl/nightly/cu130

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # cudnnfuse uses names that are private to torch, and this run finds those that are about to
      # go. `.ci/run` installs into the same environment, and keeps the torch that it finds there.
      - name: Install torch's newest pre-release
        if: github.event_name == 'schedule' || inputs.pre_release
        run: |
          python -m venv .venv
          .venv/bin/pip install --pre torch torchvision --index-url "$PRE_RELEASE_INDEX"
          .venv/bin/pip freeze | grep -E '^torch(vision)?==' > "$RUNNER_TEMP/constraints.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/constraints.txt" >> "$GITHUB_ENV"
      - run: .ci/run
