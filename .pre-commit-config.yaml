repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: ruff check --force-exclude, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: ruff format --check --force-exclude, language: system, types: [python]}
      - {id: mypy, name: mypy (packages), entry: mypy, language: system, types: [python], pass_filenames: false}
      - {id: mypy-scripts, name: mypy (tools and benchmarks), entry: mypy, language: system, files: '^(tools|examples|packages/[^/]+/(benchmarks|examples))/.*\.py$', require_serial: true}
