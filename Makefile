PYTHON ?= python3
READY := .venv/.ready

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DAGSTER_DISABLE_TELEMETRY := 1
export GX_ANALYTICS_ENABLED := false

.PHONY: setup demo test test-slow lint dev flights bench clean

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "FORGE needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	.venv/bin/python -m compileall -q forge_dagster
	@touch $@

demo: $(READY)
	.venv/bin/forge build
	.venv/bin/forge query "FROM objects.Customer ORDER BY number LIMIT 5"
	.venv/bin/forge query "FROM objects.Product ORDER BY sku LIMIT 5"
	.venv/bin/forge show Customer C0007
	.venv/bin/forge trace Product 00100 sold

test: $(READY)
	.venv/bin/python -m compileall -q forge_dagster
	.venv/bin/pytest -n auto -m "not slow" $(ARGS)

test-slow: $(READY)
	.venv/bin/pytest -n auto -m slow $(ARGS)

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

dev: $(READY)
	@mkdir -p .dagster && cp dagster.yaml .dagster/
	DAGSTER_HOME="$(CURDIR)/.dagster" .venv/bin/dagster dev $(ARGS)

flights: $(READY)
	.venv/bin/python examples/flights/deliver.py
	.venv/bin/forge -C examples/flights build

bench: $(READY)
	.venv/bin/python benchmarks/pipeline.py 2000000 --peers
	.venv/bin/python benchmarks/pipeline.py 20000000
	.venv/bin/python benchmarks/growth.py memory builds transforms lineage
	.venv/bin/python benchmarks/ingest.py 0.25 1 3
	.venv/bin/python benchmarks/review.py 2000000 20000000
	.venv/bin/python benchmarks/objects.py 1000000 10000000
	.venv/bin/python benchmarks/identity.py speed memory

# Leaves .forge/, which holds the raw zone.
clean:
	rm -rf .venv .dagster dist
