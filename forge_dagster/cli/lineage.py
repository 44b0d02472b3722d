"""Lineage, impact and traces, for people and for Mermaid."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from forge_dagster.cli.output import print_labeled, print_table, print_warnings, printable
from forge_dagster.core.wording import pluralize

if TYPE_CHECKING:
    from forge_dagster.lineage.results import ColumnLineage, Impact
    from forge_dagster.services.results import TraceReport

Edges = Sequence[Mapping[str, Any]]
_KINDS = {
    "columns": "column",
    "properties": "property",
    "rules": "rule",
    "expectations": "expectation",
    "queries": "query",
    "actions": "action",
}


def _how(name: str, report: "ColumnLineage | Impact") -> str:
    ways = ", ".join(report.indirect.get(name, ["value"]))
    return f"may depend on it ({ways})" if name in report.may_depend_on else ways


def print_lineage(column: str, report: "ColumnLineage") -> None:
    print_labeled(printable(column), "bold", f" is marked {', '.join(report.markings)}" if report.markings else "")
    if names := [*report.columns, *report.indirect]:
        print()
        print_table(["source column", "way"], ([name, _how(name, report)] for name in names), indent=2)
    else:
        print("It comes from no source column.")
    if report.through:
        print(printable(f"\nThe values pass through {', '.join(report.through)}."))


def print_impact(column: str, report: "Impact") -> None:
    rows = [[noun, name, _how(name, report)] for kind, noun in _KINDS.items() for name in getattr(report, kind)]
    print_labeled(printable(column), "bold", " reaches" if rows else " reaches nothing.")
    if rows:
        print()
        print_table(["kind", "name", "way"], rows, indent=2)


def print_graph(edges: Edges) -> None:
    ordered = sorted(edges, key=lambda edge: str(edge["to"]))
    groups = groupby(ordered, lambda edge: str(edge["to"]))
    print_table(["name", "reads"], ([name, ", ".join(edge["from"] for edge in group)] for name, group in groups))


def print_mermaid(edges: Edges) -> None:
    """A dataset is a box around its columns. A dotted arrow carries no values, or may not."""
    ends = [(edge[end], edge[f"{end}_column"]) for edge in edges for end in ("from", "to")]
    ids = {end: f"n{n}" for n, end in enumerate(dict.fromkeys([*((table, None) for table, _ in ends), *ends]))}
    lines = []
    for table in (table for table, column in ids if column is None):
        box = f'{ids[table, None]}["{_escaped(table)}"]'
        columns = [f'    {id_}["{_escaped(name)}"]' for (own, name), id_ in ids.items() if own == table and name]
        lines += [f"subgraph {box}", *columns, "end"] if columns else [box]
    has_columns = any(column for _, column in ends)
    for edge, source, target in zip(edges, ends[::2], ends[1::2], strict=True):
        way = "rows" if has_columns and source[1] is None and edge["way"] == "value" else edge["way"]
        label = " ".join([*["may"] * (not edge["sure"]), *({way} - {"value"})])
        # Mermaid cannot draw an arrow from a column to its own box.
        if target != (source[0], None):
            lines.append(f"{ids[source]} {f'-. {label} .->' if label else '-->'} {ids[target]}")
    print("\n    ".join(["flowchart LR", *lines]))


def _escaped(name: str) -> str:
    return re.sub(r"[^\w .@-]", lambda found: f"#{ord(found[0])};", name)


def print_trace(trace: "TraceReport") -> None:
    print_labeled(
        printable(f"{trace.type} {trace.key}"),
        "bold",
        f": {trace.property} = {'NULL' if trace.value is None else trace.value}",
    )
    for source, count in trace.counts.items():
        shown = [origin for origin in trace.origins if origin["source"] == source]
        print()
        print_labeled(
            printable(f"From {pluralize(count, 'row')} of {source}"),
            "bold",
            f", the first {len(shown)}" if len(shown) < count else "",
        )
        for file, rows in groupby(shown, lambda origin: origin["file"]):
            lines = [str(row["line"]) for row in rows]
            print(printable(f"  {file}, line{'s' * (len(lines) > 1)} {', '.join(lines)}"))
    for edit in trace.edits:
        print()
        print_labeled(f"From decision {edit['decision']}", "bold", "")
        time = edit["decided_at"][:19].replace("T", " ")
        done = f"  {edit['decided_by']} ran {edit['action']} on {edit['type']} {edit['object']} at {time} UTC."
        print(printable(f"{done} {edit['reason']}".rstrip()))
    print()
    print_labeled("Way", "bold", "")
    header = ["dataset", "columns", "rows", "commit", "run", "input states"]
    print_table(header, map(_step, trace.path), right=("rows",), indent=2)
    print_warnings(f"This is not exact. {note}" for note in trace.notes)


def _step(step: Mapping[str, Any]) -> list[str]:
    commit = step["commit"][:8] + " and changes" * step["dirty"] if step["commit"] else ""
    inputs = ", ".join(f"{table} {pin['state'][:8]}" for table, pin in step["inputs"].items())
    return [step["dataset"], ", ".join(step["columns"]), f"{step['rows']:,}", commit, step["run"], inputs]
