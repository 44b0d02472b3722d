"""Remembers what has been worked out from the text of a query: its syntax tree, its columns and its lineage.

Each result is kept under a digest of everything that it was computed from. So it is never out of date, and projects,
branches and roles can share it. No result holds values from a table.

Results live as long as the process. Within `saved_in`, they also pass from one process to the next through a file.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import duckdb

from forge_dagster.core.digest import digest
from forge_dagster.core.project_files import read_cache, write_cache
from forge_dagster.version import __version__

#: A process that holds more results forgets them all, so that a server does not grow with each query that it answers.
MAX_RESULTS = 5_000
#: Besides the results that were just used, the file keeps so many characters of others, such as another command's.
MAX_SPARE_CHARACTERS = 1_000_000

#: Results as JSON text, by their digests.
_results: dict[str, str] = {}
#: Within `saved_in`: the results in its file, and those that the block has used so far.
_open_file: ContextVar[tuple[dict[str, str], dict[str, str]] | None] = ContextVar("open_file", default=None)


def remembered(inputs: tuple[object, ...], compute: Callable[[], str]) -> Any:
    """Return the value of the JSON text that `compute` returns, and call it only if that text is not known yet.

    Each caller gets a copy of its own. An error is not remembered.

    Args:
        inputs: A name for the computation, and all that its result depends on, as plain data.
    """
    key = digest(*inputs)
    text = _find(key) or compute()
    _keep(key, text)
    return json.loads(text)


def remember_all(name: str, arguments: Iterable[str], compute: Callable[[list[str]], list[str]]) -> None:
    """Prepare for `remembered((name, argument), ...)`, with one call that computes all results which are missing."""
    keys = {argument: digest(name, argument) for argument in arguments}
    if missing := [argument for argument, key in keys.items() if not _find(key)]:
        for argument, text in zip(missing, compute(missing), strict=True):
            _keep(keys[argument], text)


def _find(key: str) -> str | None:
    saved, _ = _open_file.get() or ({}, {})
    return _results.get(key) or saved.get(key)


def _keep(key: str, text: str) -> None:
    if len(_results) >= MAX_RESULTS:
        _results.clear()
    _, used = _open_file.get() or ({}, {})
    _results[key] = used[key] = text


@contextmanager
def saved_in(file: Path) -> Iterator[None]:
    """Let the block use the results in a cache file, and add its new ones to that file."""
    content = read_cache(file)
    is_valid = isinstance(content, dict) and content.get("code") == code_version()
    saved: dict[str, str] = content["results"] if is_valid else {}
    used: dict[str, str] = {}
    token = _open_file.set((saved, used))
    try:
        yield
    finally:
        _open_file.reset(token)
    if used.keys() - saved.keys():
        write_cache(file, {"code": code_version(), "results": used | _spare_results(saved, used)})


def _spare_results(saved: dict[str, str], used: dict[str, str]) -> dict[str, str]:
    """Return the unused results that stay in the file. It lists those first that were used last."""
    spare, room = {}, MAX_SPARE_CHARACTERS
    for key, text in saved.items():
        if key not in used and len(text) <= room:
            spare[key] = text
            room -= len(text)
    return spare


@cache
def code_version() -> str:
    """Return a digest that changes with DuckDB and with the modules that compute the results."""
    modules = sorted(Path(__file__).parent.rglob("*.py"))
    return digest(__version__, duckdb.__version__, [module.stat().st_mtime_ns for module in modules])
