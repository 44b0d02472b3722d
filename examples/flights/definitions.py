from pathlib import Path

from forge_dagster import load_definitions

defs = load_definitions(Path(__file__).parent)
