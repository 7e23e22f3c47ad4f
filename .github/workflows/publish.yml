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
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Build the tag's package, if it declares the tag's version
        run: |
          folder="packages/${GITHUB_REF_NAME%-v*}"
          grep --line-regexp --fixed-strings "__version__ = \"${GITHUB_REF_NAME##*-v}\"" "$folder"/src/*/__init__.py
          pip install build
          python -m build --outdir dist "$folder"
      - uses: actions/upload-artifact@v7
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
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
