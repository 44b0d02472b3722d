"""Lays out the reports of `forge import dbt`."""

from collections import Counter

from forge_dagster.cli.output import BAD, GOOD, WARN, print_labeled, print_line, print_table
from forge_dagster.core.wording import format_list, pluralize
from forge_dagster.dbt_import.importer import UNFINISHED_FOLDER
from forge_dagster.dbt_import.report import ComparisonReport, ImportReport, NodeReport, Status

_STATUSES: tuple[Status, ...] = ("converted", "changed", "left_out")
_MOST_NAMES = 8


def print_import(report: ImportReport) -> None:
    """Print the counts, and then each note once, below the nodes that it is about."""
    counts = Counter((node.kind, node.status) for node in report.nodes)
    kinds = sorted({node.kind for node in report.nodes})
    header = ["kind", "converted", "changed", "left out"]
    rows = [[kind, *(str(counts[kind, status] or "") for status in _STATUSES)] for kind in kinds]
    print_table(header, rows, right=header[1:])
    for status, label, style in (("changed", "changed: ", WARN), ("left_out", "left out: ", BAD)):
        names_by_note: dict[str, list[str]] = {}
        for node in report.nodes:
            for note in (node.notes if status == "changed" else node.notes[:1]) if node.status == status else ():
                names_by_note.setdefault(note, []).append(_label(node))
        notes_by_names: dict[tuple[str, ...], list[str]] = {}
        for note, names in names_by_note.items():
            notes_by_names.setdefault(tuple(names), []).append(note)
        for same_names, notes in notes_by_names.items():
            print()
            print_labeled(label, style, format_list(same_names, _MOST_NAMES))
            for note in notes:
                print_line(f"  {note}")
    print(f"\nWrote {pluralize(len(report.files), 'file')}.")
    if any(file.startswith(f"{UNFINISHED_FOLDER}/") for file in report.files):
        print(f"Drafts of what is left out are in {UNFINISHED_FOLDER}/. Move each to transforms/ once it is mended.")
    if report.url_variables:
        print(f"Set {format_list(report.url_variables)} to the database's URL, and run forge build --fetch.")
    else:
        print("Run forge build --fetch." if report.needs_fetch else "Run forge build.")
    print("Then run this command with --compare URL, to compare each table with dbt's.")


def _label(node: NodeReport) -> str:
    """A source's own name lacks that of its system, and a model's lacks its version."""
    return node.dataset if node.dataset and node.kind in ("source", "model") else node.name


def print_comparison(report: ComparisonReport) -> None:
    header = ["dataset", "status", "rows", "only in dbt", "only in FORGE", "reason"]
    rows = [
        [
            table.dataset,
            table.status,
            "" if table.rows is None else f"{table.rows:,}",
            *(f"{count:,}" if count else "" for count in (table.only_in_dbt, table.only_in_forge)),
            table.reason,
        ]
        for table in report.tables
    ]
    print_table(header, rows, right=header[2:5], styles={"equal": GOOD, "skipped": WARN, "differs": BAD, "failed": BAD})
    counts = Counter(table.status for table in report.tables)
    print()
    print_labeled(", ".join(f"{count} {status}" for status, count in counts.items()), GOOD if report.ok else BAD)
