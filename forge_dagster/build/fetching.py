"""`forge fetch`: fetches sources from their databases and functions. It is the only code that contacts them."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from forge_dagster.build.declarations import read_config
from forge_dagster.build.reports import FetchReport, SourceFetch
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import Diagnostics, ErrorCode, ForgeError, InvalidError, OutageError, Problem
from forge_dagster.core.project_files import CONFIG_FILE
from forge_dagster.core.table_names import Namespace, find_name
from forge_dagster.core.wording import suggest
from forge_dagster.ingest.fetching.fetcher import fetch_source
from forge_dagster.ingest.fetching.reader import Reader
from forge_dagster.ingest.landing.fetched import FetchedPath
from forge_dagster.ingest.spec import Source
from forge_dagster.pipeline.selection import select
from forge_dagster.transforms.python_loader import ProjectCode

logger = logging.getLogger(__name__)


def fetch(
    workspace: Workspace, names: Collection[str], progress: Callable[[str], None], *, full: bool, unmask: bool
) -> FetchReport:
    """Fetch the named sources, or all that are fetched. One that fails does not hold up the others."""
    workspace.require_branch()
    results = []
    for name, (source, code_folder) in _select(workspace, names).items():
        started = time.monotonic()
        try:
            with _reporting_bugs():
                reader = _reader(source, code_folder, workspace.root)
                outcome = fetch_source(workspace.store, name, source, reader, progress, full=full)
        except OutageError:
            raise
        except ForgeError as error:
            problem = error.problems[0] if unmask else _safe_problem(workspace, name, error)
            fields = {**problem.fields, "source": name}
            if problem.code is ErrorCode.TRANSFORM_FAILED:
                problem = replace(problem, code=ErrorCode.FETCH_FAILED)
            problem = replace(problem, location=problem.location or source.at(), fields=fields)
            result = SourceFetch(name, "failed", error=str(problem), problems=(problem,))
        else:
            result = SourceFetch(name, "unchanged", rows_read=outcome.rows_read, reason=outcome.cause)
            if stored := outcome.delivery:
                mode, path = "full" if stored.is_full else "incremental", str(FetchedPath.of(stored))
                result = replace(result, status="fetched", mode=mode, rows=stored.rows, path=path)
        results.append(replace(result, seconds=round(time.monotonic() - started, 3)))
    return FetchReport(tuple(results))


def fetched_upstream(workspace: Workspace, datasets: Collection[str], exclude: Collection[str]) -> list[str]:
    """Return the fetched sources that these datasets are made from, or all of them."""
    names = [name for name, source in _sources_in(workspace.code().folder).items() if source.is_fetched]
    if not (datasets or exclude) or not names:
        return names
    manifest = workspace.manifest()
    needed = manifest.with_upstream(select(manifest, datasets or None, exclude))
    needed.intersection_update(select(manifest, None, exclude))
    return [name for name in names if Namespace.RAW.table(name) in needed]


def _select(workspace: Workspace, names: Collection[str]) -> dict[str, tuple[Source, Path]]:
    """Return each source to fetch, with the folder of the code that declares it.

    Production fetches as its release says. But a release fetches nothing, and cannot build without a first delivery. So
    a source that the release does not fetch yet may be named, and is then taken from the working tree.
    """
    folder = workspace.code().folder
    sources = {name: (source, folder) for name, source in _sources_in(folder).items()}
    fetched = {name: found for name, found in sources.items() if found[0].is_fetched}
    is_released = folder != workspace.root and (workspace.root / CONFIG_FILE).is_file()
    if is_released and not all(find_name(name, fetched) for name in names):
        unreleased = {
            name: (each, workspace.root) for name, each in _sources_in(workspace.root).items() if each.is_fetched
        }
        fetched = unreleased | fetched
    selected = {}
    for name in names:
        if (found := find_name(name, fetched)) is None:
            if find_name(name, sources):
                raise InvalidError(f"{name} reads files, so there is nothing to fetch.", hint="Run forge build.")
            message, hint = f'There is no fetched source "{name}".', suggest(name, fetched)
            raise InvalidError(message, hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"source": name})
        selected[found] = fetched[found]
    return selected if names else fetched


def _sources_in(folder: Path) -> Mapping[str, Source]:
    """Read forge.yaml alone, so that a mistake in a transform stops no fetch."""
    diagnostics = Diagnostics()
    config = read_config(folder, diagnostics)
    diagnostics.raise_if_errors()
    assert config is not None
    return config.sources


def _reader(source: Source, code_folder: Path, root: Path) -> Reader:
    if source.database:
        from forge_dagster.ingest.fetching.database import DatabaseReader

        return DatabaseReader(source.database, root, source.columns, is_snapshot=source.mode == "snapshot")
    from forge_dagster.ingest.fetching.function import FunctionReader

    code = ProjectCode(code_folder, root)
    return FunctionReader(source, root, partial(code.running_function, source.python or "", source.at("python")))


@contextmanager
def _reporting_bugs() -> Iterator[None]:
    """Turn an exception that nothing expected into the failure of one source."""
    try:
        yield
    except (ForgeError, OSError):
        raise
    except Exception as error:
        logger.debug("The fetch failed unexpectedly.", exc_info=error)
        summary = f"The fetch failed unexpectedly with {type(error).__name__}"
        hint = "Fetch again. If it fails the same way, report it as a bug in FORGE."
        failure = ForgeError(f"{summary}: {str(error).rstrip('.')}.", hint=hint, code=ErrorCode.INTERNAL)
        failure.redacted = f"{summary}."
        raise failure from None


def _safe_problem(workspace: Workspace, name: str, error: ForgeError) -> Problem:
    """Return an error's problem, without the text that may quote values if the source has marked columns."""
    problem = error.problems[0]
    if not error.redacted or not _may_have_marked_columns(workspace, name):
        return problem
    hint = f"The rest may quote marked values. To see it, run forge fetch {name} --unmask."
    return replace(problem, message=error.redacted, hint=hint)


def _may_have_marked_columns(workspace: Workspace, name: str) -> bool:
    try:
        compiled = workspace.compile()
    except InvalidError:
        return True
    raw_table = Namespace.RAW.table(name)
    return raw_table not in compiled.steps or bool(compiled.masked_columns.in_table(raw_table))
