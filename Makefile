PYTHON ?= python3
LOWEST_PYTHON ?= .venv/bin/python
READY := .venv/.ready
SHARED := .venv/.shared
DBT := .venv/dbt/bin/dbt
SERVERS := $(CURDIR)/.venv/servers

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DAGSTER_DISABLE_TELEMETRY := 1
export GX_ANALYTICS_ENABLED := false

.PHONY: setup demo test test-slow test-shared test-browser test-lowest lint dev console flights bench clean

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "FORGE needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	.venv/bin/python -m compileall -q forge_dagster
	@touch $@

demo: $(READY)
	.venv/bin/forge build --fetch
	.venv/bin/forge query "FROM objects.Customer ORDER BY number LIMIT 5"
	.venv/bin/forge query "FROM objects.Product ORDER BY sku LIMIT 5"
	.venv/bin/forge show Customer C0007
	.venv/bin/forge trace Product 00100 sold

test: $(READY)
	.venv/bin/python -m compileall -q forge_dagster
	.venv/bin/pytest -n auto --dist worksteal -m "not slow and not shared and not browser" $(ARGS)

# dbt gets an environment of its own. Installing dbt-core 1.12 downloads a binary from outside the package index.
$(DBT): | $(READY)
	.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python .venv/dbt
	.venv/bin/uv pip install --quiet --python .venv/dbt/bin/python --compile-bytecode 'dbt-duckdb==1.12.0' 'dbt-core~=1.11.0'

test-slow: $(READY) $(DBT)
	.venv/bin/pytest -n auto --dist worksteal -m slow $(ARGS)

# For root, PostgreSQL runs as nobody. If that user cannot enter the checkout, the servers go to a temporary folder.
$(SERVERS): | $(READY)
	@command -v micromamba >/dev/null || { echo "These tests take their servers from conda-forge. Install micromamba."; exit 1; }
	prefix="$@"; rm -f "$@"; \
	if [ "$$(id -u)" = 0 ] && ! su -s /bin/sh nobody -c 'test -x "$(@D)"'; then \
		prefix=$$(mktemp -d)/servers && chmod 755 "$${prefix%/*}" && ln -s "$$prefix" "$@"; \
	fi; \
	micromamba create --quiet --yes --prefix "$$prefix" --override-channels --channel conda-forge \
		postgresql=18 mysql-server=9 seaweedfs=4.18 $$(command -v java >/dev/null || echo openjdk=17)

# .venv/reader has other engines, without FORGE. Its DuckDB and Spark are older than FORGE's, since their Iceberg
# extension and jar have to come as packages. From 1.0.3 on, the package's jar lacks classes that Iceberg needs.
$(SHARED): $(READY) | $(SERVERS)
	.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode --constraint constraints.txt \
		--editable '.[postgres,mysql,s3,spark]' dagster-postgres
	.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python .venv/reader
	.venv/bin/uv pip install --quiet --python .venv/reader/bin/python \
		$(addsuffix ==1.5.5,duckdb duckdb-extension-iceberg duckdb-extension-avro duckdb-extension-httpfs) pytz \
		polars==2.2.0 pyiceberg==0.12.0 pyarrow==27.0.0 pyspark==3.5.10 snowpark-connect-deps-iceberg==1.0.2
	@touch $@

test-shared: $(SHARED)
	PATH="$$PATH:$(SERVERS)/bin" FORGE_TEST_SERVERS=$(SERVERS)/bin .venv/bin/pytest -n auto --dist loadfile -m shared $(ARGS)

test-browser: $(READY)
	.venv/bin/pytest -m browser $(ARGS)

# The environment is made anew each time, since uv keeps any installed version that fits.
# For another Python: make test-lowest LOWEST_PYTHON=python3.13
test-lowest: $(READY)
	.venv/bin/uv venv --quiet --clear --python $(LOWEST_PYTHON) .venv/lowest
	.venv/bin/uv pip install --quiet --python .venv/lowest/bin/python --resolution lowest-direct --editable '.[postgres,mysql,s3,spark]'
	.venv/lowest/bin/python tests/support/lowest.py

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

dev: $(READY)
	@mkdir -p .dagster && cp dagster.yaml .dagster/
	DAGSTER_HOME="$(CURDIR)/.dagster" .venv/bin/dagster dev $(ARGS)

console: $(READY)
	.venv/bin/forge console $(ARGS)

flights: $(READY)
	.venv/bin/python examples/flights/deliver.py
	.venv/bin/forge -C examples/flights build

bench: $(READY)
	.venv/bin/uv pip install --quiet --python .venv/bin/python --constraint constraints.txt --editable '.[bench]'
	.venv/bin/python benchmarks/tpch.py 1 --peers
	.venv/bin/python benchmarks/tpch.py 1 --change appended
	.venv/bin/python benchmarks/tpch.py 1 --change dimensions
	.venv/bin/python benchmarks/tpch.py 5
	.venv/bin/python benchmarks/pipeline.py 2000000 --peers
	.venv/bin/python benchmarks/pipeline.py 20000000
	.venv/bin/python benchmarks/dbt_import.py
	.venv/bin/python benchmarks/growth.py memory builds transforms lineage
	.venv/bin/python benchmarks/ingest.py 0.25 1
	.venv/bin/python benchmarks/review.py 2000000 20000000
	.venv/bin/python benchmarks/objects.py 1000000 10000000
	.venv/bin/python benchmarks/console.py 10000 1000000
	.venv/bin/python benchmarks/api.py
	.venv/bin/python benchmarks/erasure.py
	.venv/bin/python benchmarks/identity.py speed memory
	$(MAKE) $(SHARED) && PATH="$$PATH:$(SERVERS)/bin" .venv/bin/python benchmarks/spark.py 2000000 10000000
	FORGE_TEST_SERVERS=$(SERVERS)/bin .venv/bin/python benchmarks/fetch.py 500000 5000000

# Leaves .forge/, which holds the raw zone.
clean:
	rm -rf .venv .dagster dist
