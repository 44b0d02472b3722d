"""Lays out the report of `forge diff` as a document. What decides a review comes first, and the samples last."""

from collections.abc import Iterator, Sequence

from forge_dagster.cli.printing.document import Block, Heading, Line, Table
from forge_dagster.core.wording import format_list, pluralize
from forge_dagster.release.report import (
    CheckSummary,
    DatasetDiff,
    DiffReport,
    ExpectationDiff,
    ObjectEffects,
    SampleRow,
    SettingChange,
)

_MAX_NAMES = 40
_MAX_SAMPLE_COLUMNS = 8
_COUNT_COLUMNS = ("rows", "added", "removed", "changed")


def diff_blocks(report: DiffReport) -> list[Block]:
    """Return the whole report as blocks, which `document` can write in any of its formats."""
    blocks = [*_opening(report), *_dataset_summary(report), *_expectations(report.expectations)]
    if report.parameters:
        blocks += [Heading("Parameters"), _settings_table("parameter", report.parameters)]
    if report.access:
        blocks += [Heading("Markings and rights"), _settings_table("setting", report.access)]
    for dataset in report.datasets:
        blocks += _dataset_details(dataset)
    return blocks


def _opening(report: DiffReport) -> Iterator[Block]:
    """Yield what is compared with what, and whatever fails."""
    yield Heading(f"What {report.branch} does to the data", level=1)
    yield Line("", _describe_sides(report))
    if report.files:
        yield Line("Files:", format_list(report.files, _MAX_NAMES))

    failed = [test for test in report.tests if not test.passed]
    yield Line("Tests:", f"{len(report.tests) - len(failed)} passed, {len(failed)} failed", "bad" if failed else "good")
    for test in failed:
        yield Line("Test failed:", f"{test.dataset}: {test.name} ({test.place})\n{test.message}", "bad")
    if report.untested:
        yield Line("Changed without a test:", format_list(report.untested, _MAX_NAMES), "warn")

    for failure in report.failures:
        text = f"{failure.dataset}: {failure.error}"
        if failure.known:
            yield Line("Fails without the change too:", text, "warn")
        else:
            yield Line("Build failed:", text, "bad")
    if report.failures:
        yield Line("", "What depends on a failed dataset is compared on its earlier rows. A release would be refused.")
    for note in report.notes:
        yield Line("Note:", note)


def _describe_sides(report: DiffReport) -> str:
    change = f"Commit {report.commit[:8]}"
    if report.dirty:
        change += " with uncommitted changes"
    if not report.against:
        return f"{change}, against production."
    production = f"release {report.release}" if report.release else "the mainline"
    return f"{change}, against {production} at {report.against[:8]}."


def _dataset_summary(report: DiffReport) -> Iterator[Block]:
    """Yield one row for each dataset that differs, and the names of what depends on those."""
    yield Heading("Datasets")
    if report.datasets:
        header = ["dataset", *_COUNT_COLUMNS]
        rows = [[dataset.name, *_row_counts(dataset)] for dataset in report.datasets]
        remarks = [_remarks(dataset) for dataset in report.datasets]
        if any(remarks):
            header.append("also")
            rows = [[*row, remark] for row, remark in zip(rows, remarks, strict=True)]
        yield Table(header, rows, right=_COUNT_COLUMNS)
    else:
        yield Line("", "No dataset differs.")
    if report.unchanged:
        yield Line("Changed code, same rows:", format_list(report.unchanged, _MAX_NAMES))
    for kind, names in (("datasets", report.dependents), ("queries", report.queries), ("actions", report.actions)):
        if names:
            yield Line(f"Dependent {kind}:", format_list(names, _MAX_NAMES))


def _row_counts(dataset: DatasetDiff) -> list[str]:
    rows = f"{dataset.rows_before:,}"
    if dataset.rows_after != dataset.rows_before:
        rows += f" → {dataset.rows_after:,}"
    return [rows, f"{dataset.added:,}", f"{dataset.removed:,}", f"{dataset.changed:,}"]


def _remarks(dataset: DatasetDiff) -> str:
    """Return what the row counts do not show about a dataset."""
    if dataset.status != "changed":
        return f"{dataset.status} dataset"
    objects = dataset.objects or ObjectEffects()
    remarks = []
    if dataset.schema_changed:
        remarks.append("schema changed")
    if objects.merged:
        remarks.append(f"{objects.merged:,} merged")
    if objects.split:
        remarks.append(f"{objects.split:,} split")
    if objects.new_conflicts:
        remarks.append(pluralize(objects.new_conflicts, "new conflict"))
    if not remarks and objects.records_changed and not dataset.changed:
        remarks.append("records changed")
    return ", ".join(remarks)


def _expectations(checks: Sequence[ExpectationDiff]) -> Iterator[Block]:
    """Yield the expectations that fail or have changed. Those that pass as before are only counted."""
    if not checks:
        return
    yield Heading("Expectations")
    notable = [check for check in checks if not _passes_as_before(check)]
    if notable:
        yield Table(["dataset", "expectation", "before", "after"], [_expectation_row(check) for check in notable])
    if others := len(checks) - len(notable):
        label = f"{others:,} more checked again:" if notable else f"{others:,} checked again:"
        yield Line(label, "all pass" if others > 1 else "it passes", "good")
    for check in notable:
        if check.after and not check.after.passed and check.after != check.before:
            is_abort = check.after.severity == "abort"
            yield Line(f"{check.dataset}, {check.name}:", check.detail, "bad" if is_abort else "warn")
            if check.sample:
                yield _sample_table(check.sample)


def _passes_as_before(check: ExpectationDiff) -> bool:
    if check.redefined or check.after is None:
        return False
    return check.after.passed and check.before in (None, check.after)


def _expectation_row(check: ExpectationDiff) -> list[str]:
    before = _describe_result(check.before) if check.before else "new"
    after = _describe_result(check.after) if check.after else "removed"
    if check.redefined:
        after += ", redefined"
    return [check.dataset, check.name, before, after]


def _describe_result(result: CheckSummary) -> str:
    if result.passed:
        return f"passes ({result.severity})"
    if result.failing_rows:
        return f"fails on {pluralize(result.failing_rows, 'row')} ({result.severity})"
    return f"fails ({result.severity})"


def _settings_table(title: str, settings: Sequence[SettingChange]) -> Table:
    rows = [[setting.name, setting.before or "", setting.after or ""] for setting in settings]
    return Table([title, "before", "after"], rows, is_comparison=True)


def _dataset_details(dataset: DatasetDiff) -> Iterator[Block]:
    """Yield a dataset's changes of schema, with samples of its changed, removed and added rows."""
    yield Heading(dataset.name)
    if dataset.schema:
        yield _settings_table("type of", dataset.schema)
    if dataset.columns:
        yield _changed_values_table(dataset)
    if dataset.added and dataset.removed and not dataset.key:
        yield Line("", "It has no key that both sides share, so a changed row counts as one removed and one added.")
    yield from _count_with_sample(dataset.removed, "removed", dataset.removed_sample)
    yield from _count_with_sample(dataset.added, "added", dataset.added_sample)
    if dataset.objects:
        yield from _object_effects(dataset.objects)


def _changed_values_table(dataset: DatasetDiff) -> Table:
    """Return some old and new values of each changed column. Only a column's first row has its name and count."""
    rows = []
    for column in dataset.columns:
        for position, change in enumerate(column.samples):
            labels = [column.name, f"{column.changed:,}"] if position == 0 else ["", ""]
            key = ", ".join("NULL" if value is None else value for value in change.key.values())
            rows.append([*labels, key, change.before, change.after])
    header = ["column", "rows", f"at {', '.join(dataset.key)}", "before", "after"]
    return Table(header, rows, right=["rows"], is_comparison=True)


def _object_effects(objects: ObjectEffects) -> Iterator[Block]:
    yield from _count_with_sample(objects.merged, "merged", objects.merged_sample)
    yield from _count_with_sample(objects.split, "split", objects.split_sample)
    yield from _count_with_sample(objects.new_conflicts, "newly in conflict", objects.conflict_sample)
    counts = {
        "Records that state something else, at any valid time:": objects.records_changed,
        "Conflicts that end:": objects.settled_conflicts,
        "Newly rejected:": objects.new_rejects,
        "New pairs to review:": objects.new_reviews,
    }
    for label, count in counts.items():
        if count:
            yield Line(label, f"{count:,}")


def _count_with_sample(count: int, description: str, sample: Sequence[SampleRow]) -> Iterator[Block]:
    if sample:
        ending = ", such as:" if count > len(sample) else ":"
        yield Line(f"{count:,} {description}{ending}")
        yield _sample_table(sample)


def _sample_table(sample: Sequence[SampleRow]) -> Table:
    names = list(sample[0])[:_MAX_SAMPLE_COLUMNS]
    return Table(names, [[row[name] for name in names] for row in sample])
