"""Reports a fetched delivery that a build refuses. Unlike a file, it cannot be mended: a full fetch takes its place."""

from dataclasses import replace

from forge_dagster.ingest.landing.fetched import replaced_by_full_fetch
from forge_dagster.pipeline.context import BuildContext, StagedResult


def with_advice_on_refusals(staged: StagedResult, source_name: str, context: BuildContext) -> StagedResult:
    """Tell the way out for each refused fetch. One that a full fetch has already replaced is only worth a warning."""
    replaced = replaced_by_full_fetch(context.pending)
    advice = f"To mend a fetched file, correct the data at its origin and run forge fetch {source_name} --full."
    problems, warnings = [], list(staged.warnings)
    for problem in staged.problems:
        if problem.location and problem.location.file in replaced:
            warnings.append(f"{problem.location}: {problem.message} A full fetch has replaced this one.")
        else:
            problems.append(replace(problem, hint=f"{problem.hint} {advice}".lstrip()))
    files_left = [file for file in staged.files_left if file.path not in replaced]
    return replace(staged, problems=problems, warnings=warnings, files_left=files_left)
