"""Finds the files that make up a project, and reads and writes the small caches beside its store."""

import json
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from forge_dagster.core.tables import new_id

CONFIG_FILE, LOCK_FILE = "forge.yaml", "ontology/versions.lock"
_TEXT = (".sql", ".py", ".yaml", ".yml")
_DATA = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")


def is_hidden(name: str) -> bool:
    """Return whether a file is hidden, or is one that editors, Excel or Python leave behind."""
    return name.startswith((".", "~$", "#")) or name == "__pycache__"


def is_code(path: str) -> bool:
    """Return whether a file in the project's folder can affect what is built."""
    return path == CONFIG_FILE or path.endswith(".py") or path.partition("/")[0] in ("transforms", "ontology")


def is_data(path: str) -> bool:
    """Return whether a file's extension is that of a data format that FORGE reads, gzipped or not."""
    return path.lower().removesuffix(".gz").endswith(_DATA)


def dataset_name(path: str) -> str:
    """Return the name of the dataset that a file under transforms/ defines."""
    file = PurePosixPath(path)
    return (file.with_suffix("") if file.suffix.lower() == ".gz" else file).stem


def project_files(root: Path) -> list[str]:
    """Return forge.yaml, the lock file, and the relevant files under transforms/ and ontology/."""
    found = []
    for top in ("transforms", "ontology"):
        for folder, subfolders, names in os.walk(root / top, followlinks=True):
            subfolders[:] = [name for name in subfolders if not is_hidden(name)]
            relative = Path(folder).relative_to(root).as_posix()
            known = (name for name in names if name.lower().endswith(_TEXT) or is_data(name))
            found += [f"{relative}/{name}" for name in known if not is_hidden(name)]
    return [CONFIG_FILE, LOCK_FILE, *sorted(found)]


def read_cache(path: Path) -> Any:
    """Return the cached JSON value, or None. Losing a cache costs time and nothing else."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_cache(path: Path, value: object) -> None:
    """Replace a cache file. In a project without a store this does nothing, so that only a build creates one."""
    draft = path.with_suffix(f".{new_id()}")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps(value))
        draft.replace(path)
