name: publish

on:
  push:
    tags: ["*-v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the tag's package, if it declares the tag's version
        run: |
          folder="packages/${GITHUB_REF_NAME%-v*}"
          grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME##*-v}\"" "$folder/pyproject.toml"
          pip install build
          python -m build --outdir dist "$folder"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  upload:
    needs: build
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
