name: test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  whole-repository:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: bash .ci/run

  changed-packages:
    runs-on: ubuntu-latest
    outputs:
      cells: ${{ steps.list.outputs.cells }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - id: list
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          git cat-file -e "$BASE" || BASE=""
          cells=$(python3 tools/release.py --cells-since "$BASE")
          echo "cells=$cells" >> "$GITHUB_OUTPUT"

  cell:
    needs: changed-packages
    if: needs.changed-packages.outputs.cells != '[]'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.changed-packages.outputs.cells) }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install hatch
      - run: hatch run "cell.$CELL:test"
        working-directory: packages/${{ matrix.package }}
        env:
          CELL: ${{ matrix.cell }}
