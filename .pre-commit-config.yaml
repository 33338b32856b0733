# The hooks run the ruff and mypy of the project's environment, so uv.lock is the only place that pins their versions.
# --no-sync keeps them offline. Run `uv sync` first, and again after uv.lock changes.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run --no-sync ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: uv run --no-sync ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
        require_serial: true
      - id: mypy
        name: mypy
        entry: uv run --no-sync mypy
        language: system
        files: ^(jaxrec/|pyproject\.toml$|uv\.lock$)
        pass_filenames: false
