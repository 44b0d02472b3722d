"""Prints lineage, impact and traces, as text or as a Mermaid flowchart."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from forge_dagster.cli.output import BOLD, print_labeled, print_line, print_table, print_warnings
from forge_dagster.core.wording import pluralize
from forge_dagster.lineage.results import ColumnLineage, Impact
from forge_dagster.services.results import TraceReport

#: As in `ColumnLineage.edges`.
_Edge = Mapping[str, Any]
#: A dataset and one of its columns, or None for the dataset as a whole.
_Node = tuple[str, str | None]


def print_lineage(column: str, report: ColumnLineage) -> None:
    print_labeled(column, BOLD, f" is marked {', '.join(report.markings)}" if report.markings else "")
    if names := [*report.columns, *report.indirect]:
        print()
        print_table(["source column", "way"], ([name, _describe_ways(name, report)] for name in names), indent=2)
    else:
        print("It comes from no source column.")
    if report.through:
        print_line(f"\nThe values pass through {', '.join(report.through)}.")


def print_impact(column: str, report: Impact) -> None:
    dependents = {
        "column": report.columns,
        "property": report.properties,
        "rule": report.rules,
        "expectation": report.expectations,
        "query": report.queries,
        "action": report.actions,
    }
    rows = [[kind, name, _describe_ways(name, report)] for kind, names in dependents.items() for name in names]
    if rows:
        print_labeled(column, BOLD, " reaches")
        print()
        print_table(["kind", "name", "way"], rows, indent=2)
    else:
        print_labeled(column, BOLD, " reaches nothing.")


def _describe_ways(name: str, report: ColumnLineage | Impact) -> str:
    ways = ", ".join(report.indirect.get(name, ["value"]))
    return f"may depend on it ({ways})" if name in report.may_depend_on else ways


def print_graph(edges: Sequence[_Edge]) -> None:
    """Print each dataset, query and action with the datasets that it reads."""
    by_reader = groupby(sorted(edges, key=itemgetter("to")), key=itemgetter("to"))
    print_table(["name", "reads"], ([name, ", ".join(edge["from"] for edge in group)] for name, group in by_reader))


def print_mermaid(edges: Sequence[_Edge]) -> None:
    """Print a flowchart in which each dataset is a box around its columns."""
    ends = [node for edge in edges for node in _ends(edge)]
    datasets = list(dict.fromkeys(dataset for dataset, _ in ends))
    nodes: list[_Node] = [*((dataset, None) for dataset in datasets), *ends]
    ids = {node: f"n{number}" for number, node in enumerate(dict.fromkeys(nodes))}

    lines = []
    for dataset in datasets:
        box = _mermaid_box(ids[dataset, None], dataset)
        columns = [_mermaid_box(id_, column) for (owner, column), id_ in ids.items() if owner == dataset and column]
        if columns:
            lines += [f"subgraph {box}", *(f"    {column}" for column in columns), "end"]
        else:
            lines.append(box)

    has_columns = any(column for _, column in ends)
    for edge in edges:
        source, target = _ends(edge)
        # Mermaid cannot draw an arrow from a column to its own box.
        if target != (edge["from"], None):
            lines.append(f"{ids[source]} {_mermaid_arrow(edge, has_columns=has_columns)} {ids[target]}")
    print("\n    ".join(["flowchart LR", *lines]))


def _ends(edge: _Edge) -> tuple[_Node, _Node]:
    return (edge["from"], edge["from_column"]), (edge["to"], edge["to_column"])


def _mermaid_box(id_: str, label: str) -> str:
    escaped = re.sub(r"[^\w .@-]", lambda match: f"#{ord(match[0])};", label)
    return f'{id_}["{escaped}"]'


def _mermaid_arrow(edge: _Edge, *, has_columns: bool) -> str:
    """Return a solid arrow if values certainly flow along an edge, and otherwise a dotted one with a label."""
    words = [] if edge["sure"] else ["may"]
    if edge["way"] != "value":
        words.append(edge["way"])
    elif has_columns and edge["from_column"] is None:
        words.append("rows")
    return f"-. {' '.join(words)} .->" if words else "-->"


def print_trace(trace: TraceReport) -> None:
    """Print a value, the raw rows and edits that it comes from, and the datasets in between."""
    value = "NULL" if trace.value is None else trace.value
    print_labeled(f"{trace.type} {trace.key}", BOLD, f": {trace.property} = {value}")
    if any(each["records"] for each in trace.values):
        print()
        print_table(["value", "from", "rows"], map(_value_row, trace.values), indent=2)
    for source, count in trace.counts.items():
        print()
        _print_origins(source, count, [origin for origin in trace.origins if origin["source"] == source])
    for edit in trace.edits:
        print()
        _print_edit(edit)
    print()
    print_labeled("Way", BOLD)
    header = ["dataset", "columns", "rows", "commit", "run", "input states"]
    print_table(header, map(_path_row, trace.path), right=["rows"], indent=2)
    print_warnings(f"This is not exact. {note}" for note in trace.notes)


def _value_row(value: Mapping[str, Any]) -> list[str]:
    places = [f"{origin['file']}:{origin['line']}" for origin in value["origins"]]
    return [value["value"], ", ".join(value["records"]), ", ".join(places)]


def _print_origins(source: str, count: int, origins: Sequence[Mapping[str, Any]]) -> None:
    shown = f", the first {len(origins)}" if len(origins) < count else ""
    print_labeled(f"From {pluralize(count, 'row')} of {source}", BOLD, shown)
    for file, of_file in groupby(origins, key=itemgetter("file")):
        rows = list(of_file)
        lines = f"{'lines' if len(rows) > 1 else 'line'} {', '.join(str(row['line']) for row in rows)}"
        if "table" not in rows[0]:
            print_line(f"  {file}, {lines}")
            continue
        keys = "; ".join(
            ", ".join(f"{name} = {value}" for name, value in row["key"].items()) for row in rows if row["key"]
        )
        time = rows[0]["fetched_at"][:19].replace("T", " ")
        print_line(f"  {rows[0]['table']}, fetched at {time} UTC, {keys or lines}")


def _print_edit(edit: Mapping[str, Any]) -> None:
    print_labeled(f"From decision {edit['decision']}", BOLD)
    time = edit["decided_at"][:19].replace("T", " ")
    sentence = f"{edit['decided_by']} ran {edit['action']} on {edit['type']} {edit['object']} at {time} UTC."
    print_line(f"  {sentence} {edit['reason']}".rstrip())


def _path_row(step: Mapping[str, Any]) -> list[str]:
    commit = (step["commit"] or "")[:8]
    if commit and step["dirty"]:
        commit += " and changes"
    inputs = ", ".join(f"{table} {pin['state'][:8]}" for table, pin in step["inputs"].items())
    return [step["dataset"], ", ".join(step["columns"]), f"{step['rows']:,}", commit, step["run"], inputs]
