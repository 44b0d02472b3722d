"""A diff for people, with what decides a review first and the samples last."""

from collections.abc import Iterator, Sequence

from forge_dagster.cli.document import Block, Heading, Line, Table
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

_MOST_NAMES, _MOST_COLUMNS = 40, 8
_COUNTS = ("rows", "added", "removed", "changed")


def diff_blocks(report: DiffReport) -> list[Block]:
    found = [*_opening(report), *_summary(report), *_expectations(report.expectations), *_declared(report)]
    return found + [block for dataset in report.datasets for block in _dataset(dataset)]


def _opening(report: DiffReport) -> Iterator[Block]:
    yield Heading(f"What {report.branch} does to the data", 1)
    own = f"Commit {report.commit[:8]}{' with uncommitted changes' if report.dirty else ''}"
    release = f"release {report.release}" if report.release else "the mainline"
    yield Line("", f"{own}, against {f'{release} at {report.against[:8]}' if report.against else 'production'}.")
    if report.files:
        yield Line("Files:", format_list(report.files, _MOST_NAMES))
    failed = [test for test in report.tests if not test.passed]
    yield Line("Tests:", f"{len(report.tests) - len(failed)} passed, {len(failed)} failed", "bad" if failed else "good")
    for test in failed:
        yield Line("Test failed:", f"{test.dataset}: {test.name} ({test.place})\n{test.message}", "bad")
    if report.untested:
        yield Line("Changed without a test:", format_list(report.untested, _MOST_NAMES), "warn")
    for failure in report.failures:
        label = "Fails without the change too:" if failure.known else "Build failed:"
        yield Line(label, f"{failure.dataset}: {failure.error}", "warn" if failure.known else "bad")
    if report.failures:
        yield Line("", "What rests on a failed dataset is compared on its earlier rows. A release would be refused.")
    yield from (Line("Note:", note) for note in report.notes)


def _summary(report: DiffReport) -> Iterator[Block]:
    yield Heading("Datasets")
    if report.datasets:
        rows = [[each.name, *_counts(each), _remarks(each)] for each in report.datasets]
        header = ["dataset", *_COUNTS, *["also"] * any(row[-1] for row in rows)]
        yield Table(header, [row[: len(header)] for row in rows], _COUNTS)
    else:
        yield Line("", "No dataset differs.")
    if report.unchanged:
        yield Line("Other code, same rows:", format_list(report.unchanged, _MOST_NAMES))
    for kind, names in (("datasets", report.dependents), ("queries", report.queries), ("actions", report.actions)):
        if names:
            yield Line(f"Dependent {kind}:", format_list(names, _MOST_NAMES))


def _counts(each: DatasetDiff) -> list[str]:
    rows = dict.fromkeys(f"{count:,}" for count in (each.rows_before, each.rows_after))
    return [" → ".join(rows), *(f"{count:,}" for count in (each.added, each.removed, each.changed))]


def _remarks(each: DatasetDiff) -> str:
    if each.status != "changed":
        return f"{each.status} dataset"
    objects = each.objects or ObjectEffects()
    said = ["schema changed"] if each.schema_changed else []
    said += [f"{count:,} {what}" for what, count in (("merged", objects.merged), ("split", objects.split)) if count]
    said += [pluralize(objects.new_conflicts, "new conflict")] if objects.new_conflicts else []
    return ", ".join(said or (["records changed"] if objects.records_changed and not each.changed else []))


def _verdict(verdict: CheckSummary | None, absent: str) -> str:
    if verdict is None:
        return absent
    rows = f" on {pluralize(verdict.failing_rows, 'row')}" if verdict.failing_rows else ""
    return f"{'passes' if verdict.passed else f'fails{rows}'} ({verdict.severity})"


def _expectations(checks: Sequence[ExpectationDiff]) -> Iterator[Block]:
    """Those that pass as they did before are only counted."""
    if not checks:
        return
    yield Heading("Expectations")
    notable = [
        each
        for each in checks
        if each.redefined or not each.after or not each.after.passed or each.before not in (None, each.after)
    ]
    if notable:
        rows = [
            [e.dataset, e.name, _verdict(e.before, "new"), _verdict(e.after, "removed") + ", redefined" * e.redefined]
            for e in notable
        ]
        yield Table(["dataset", "expectation", "before", "after"], rows)
    if others := len(checks) - len(notable):
        yield Line(
            f"{others:,} {'more ' if notable else ''}checked again:", "all pass" if others > 1 else "it passes", "good"
        )
    for each in notable:
        if each.after and not each.after.passed and each.after != each.before:
            yield Line(
                f"{each.dataset}, {each.name}:", each.detail, "bad" if each.after.severity == "abort" else "warn"
            )
            yield from _sample("", each.sample)


def _settings(what: str, settings: Sequence[SettingChange]) -> Table:
    rows = [[each.name, each.before or "", each.after or ""] for each in settings]
    return Table([what, "before", "after"], rows, compared=True)


def _declared(report: DiffReport) -> Iterator[Block]:
    if report.parameters:
        yield from (Heading("Parameters"), _settings("parameter", report.parameters))
    if report.access:
        yield from (Heading("Markings and rights"), _settings("setting", report.access))


def _sample(label: str, rows: Sequence[SampleRow]) -> Iterator[Block]:
    if rows:
        names = list(rows[0])[:_MOST_COLUMNS]
        yield from [Line(label)] if label else []
        yield Table(names, [[row[name] for name in names] for row in rows])


def _such_as(count: int, what: str, rows: Sequence[SampleRow]) -> Iterator[Block]:
    return _sample(f"{count:,} {what}{', such as' if count > len(rows) else ''}:", rows)


def _dataset(each: DatasetDiff) -> Iterator[Block]:
    yield Heading(each.name)
    if each.schema:
        yield _settings("type of", each.schema)
    if each.columns:
        rows = [
            [
                *(("", "") if place else (column.name, f"{column.changed:,}")),
                ", ".join("NULL" if value is None else value for value in sample.key.values()),
                sample.before,
                sample.after,
            ]
            for column in each.columns
            for place, sample in enumerate(column.samples)
        ]
        yield Table(["column", "rows", f"at {', '.join(each.key)}", "before", "after"], rows, ["rows"], compared=True)
    if each.added and each.removed and not each.key:
        yield Line("", "It has no key that both sides share, so a changed row counts as one removed and one added.")
    yield from _such_as(each.removed, "removed", each.removed_sample)
    yield from _such_as(each.added, "added", each.added_sample)
    if objects := each.objects:
        yield from _such_as(objects.merged, "merged", objects.merged_sample)
        yield from _such_as(objects.split, "split", objects.split_sample)
        yield from _such_as(objects.new_conflicts, "newly in conflict", objects.conflict_sample)
        counts = {
            "Records that state something else, at any valid time:": objects.records_changed,
            "Conflicts that end:": objects.settled_conflicts,
            "Newly rejected:": objects.new_rejects,
            "New pairs to review:": objects.new_reviews,
        }
        yield from (Line(label, f"{count:,}") for label, count in counts.items() if count)
