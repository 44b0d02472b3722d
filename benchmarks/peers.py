"""Installs the programs that FORGE is compared with. Each gets its own environment, with the DuckDB that it chooses."""

import subprocess
import sys
from pathlib import Path

from measure import FORGE, Command

_HOME = Path(__file__).parent / ".peers"

#: The settings of a project, with telemetry switched off.
DBT_FILES = {
    "dbt_project.yml": "name: bench\nprofile: bench\nmodels: {+materialized: table}\n"
    "flags: {send_anonymous_usage_stats: false}\n",
    "profiles.yml": "bench: {target: dev, outputs: {dev: {type: duckdb, path: dbt.duckdb}}}\n",
}
SQLMESH_FILES = {
    "config.yaml": "gateways: {local: {connection: {type: duckdb, database: mesh.duckdb}}}\n"
    "model_defaults: {dialect: duckdb, start: 2024-01-01}\ndisable_anonymized_analytics: true\n",
}


def install(name: str, *requirements: str) -> Path:
    """Create an environment with these packages, unless it exists. Return the folder of its programs."""
    home, uv = _HOME / name, FORGE.with_name("uv")
    ready = home / ".ready"
    if not ready.exists():
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, home], check=True)
        subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "--python", home, *requirements], check=True)
        ready.touch()
    return home / "bin"


def dbt_build() -> Command:
    # Installing dbt-core 1.12 downloads a binary from outside the package index.
    return [install("dbt", "dbt-duckdb==1.12.0", "dbt-core~=1.11.0") / "dbt", "build", "--no-version-check"]


def sqlmesh_plan() -> Command:
    return [install("sqlmesh", "sqlmesh==0.236.4") / "sqlmesh", "plan", "--auto-apply", "--no-prompts"]
