PYTHON ?= python3
TORCH ?= torch==2.13.0

.PHONY: quickstart test lint

quickstart: .venv/ready
	.venv/bin/python jobs/quickstart_data.py runs/quickstart.jsonl
	.venv/bin/kdhpc run jobs/quickstart.yaml

test: .venv/ready
	.venv/bin/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet '$(TORCH)'
	.venv/bin/pip install --quiet --editable '.[dev]'
	touch $@
