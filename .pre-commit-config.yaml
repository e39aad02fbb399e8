# The tools come from the `dev` extra, so the hooks and .ci/run use the same versions. Commit with .venv activated.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: ruff check --fix --force-exclude, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: ruff format --force-exclude, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false}
      - {id: imports, name: import rules, entry: lint-imports, language: system, types: [python], pass_filenames: false}
