"""Which files make up a project, and small caches beside its store."""

import json
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from forge_dagster.core.tables import new_id

CONFIG_FILE, LOCK_FILE = "forge.yaml", "ontology/versions.lock"
_TEXT = (".sql", ".py", ".yaml", ".yml")
_DATA = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".xlsm")


def is_hidden(name: str) -> bool:
    """Hidden files, and what editors, Excel and Python leave behind."""
    return name.startswith((".", "~$", "#")) or name == "__pycache__"


def is_code(path: str) -> bool:
    """Whether a path in the project's folder may decide what is built."""
    return path == CONFIG_FILE or path.endswith(".py") or path.partition("/")[0] in ("transforms", "ontology")


def is_data(path: str) -> bool:
    """Whether the name is that of a format which FORGE reads, gzipped or not."""
    return path.lower().removesuffix(".gz").endswith(_DATA)


def dataset_name(path: str) -> str:
    """The name of the dataset that a file under transforms/ makes."""
    file = PurePosixPath(path)
    return (file.with_suffix("") if file.suffix.lower() == ".gz" else file).stem


def project_files(root: Path) -> list[str]:
    found = []
    for top in ("transforms", "ontology"):
        for folder, subfolders, names in os.walk(root / top, followlinks=True):
            subfolders[:] = [name for name in subfolders if not is_hidden(name)]
            relative = Path(folder).relative_to(root).as_posix()
            known = (name for name in names if name.lower().endswith(_TEXT) or is_data(name))
            found += [f"{relative}/{name}" for name in known if not is_hidden(name)]
    return [CONFIG_FILE, LOCK_FILE, *sorted(found)]


def read_cache(path: Path) -> Any:
    """What was cached, or None. Losing a cache costs time and nothing else."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_cache(path: Path, value: object) -> None:
    """Does nothing in a project without a store, so that only a build creates one."""
    draft = path.with_suffix(f".{new_id()}")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps(value))
        draft.replace(path)
