"""Goes through the nodes of a dbt project, converts each, and accounts for every one of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from forge_dagster.core.wording import format_list
from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.data_tests import convert_data_test
from forge_dagster.dbt_import.draft import Dataset, Part
from forge_dagster.dbt_import.manifest import Node
from forge_dagster.dbt_import.models import convert_model
from forge_dagster.dbt_import.report import CannotConvertError, NodeReport, Status
from forge_dagster.dbt_import.seeds import convert_seed
from forge_dagster.dbt_import.snapshots import convert_snapshot
from forge_dagster.dbt_import.sources import convert_source
from forge_dagster.dbt_import.unit_tests import convert_unit_test

#: Each returns the name of the dataset that the node has become a part of, or None if that is the node's own.
_CONVERTERS: dict[str, Callable[[Conversion, Node], str | None]] = {
    "seed": convert_seed,
    "source": convert_source,
    "model": convert_model,
    "snapshot": convert_snapshot,
    "test": convert_data_test,
    "unit_test": convert_unit_test,
}
_DISABLED = "It is disabled in dbt. To bring it over, enable it, compile and import again."
_NO_SEMANTIC_LAYER = "FORGE has no semantic layer. Write it as a transform, or as a named query under ontology/."
_WITHOUT_COUNTERPART = {
    "operation": "It is a hook, and FORGE runs no statement besides the queries. Move it to a Dagster job.",
    "analysis": "dbt does not build an analysis either. Run it with forge query, or make it a named query.",
    "exposure": "FORGE does not record who reads a dataset. Declare it as an asset in Dagster.",
    "function": "It is a function in the warehouse. Write it as a CREATE MACRO under transforms/.",
    **dict.fromkeys(["metric", "semantic_model", "saved_query"], _NO_SEMANTIC_LAYER),
}
_IGNORED_SETTINGS = {
    "pre-hook": "Its pre-hook is left out. If that changes rows, put it into the query, or else into a Dagster job.",
    "post-hook": "Its post-hook is left out. If that changes rows, put it into the query, or else into a Dagster job.",
    "sql_header": "Its sql_header is left out. Write its functions as CREATE MACRO under transforms/.",
    "grants": "Its grants are left out. Declare roles and markings instead.",
}


@dataclass
class Outcome:
    """The result of one pass."""

    reports: list[NodeReport] = field(default_factory=list)
    datasets: list[Dataset] = field(default_factory=list)
    #: Those that are converted, but would not pass forge check. They are written apart, to be finished by hand.
    unfinished: list[Dataset] = field(default_factory=list)


def convert_all(conversion: Conversion) -> Outcome:
    manifest, outcome = conversion.manifest, Outcome()
    left_out: set[str] = set()
    for node in _in_order(conversion):
        dataset, reason = None, conversion.rejected.get(Part(node.unique_id))
        try:
            dataset = _convert(conversion, node)
        except CannotConvertError as error:
            reason = str(error)
        if missing := [each.name for each in _needed(conversion, node) if each.unique_id in left_out]:
            reason = reason or f"It needs what is left out: {format_list(missing)}. Bring that over first."
        notes = list(dict.fromkeys(conversion.notes.get(node.unique_id, ())))
        if reason:
            left_out.add(node.unique_id)
            outcome.reports.append(_report(node, "left_out", [reason, *notes] if dataset else [reason], None))
        else:
            outcome.reports.append(_report(node, "changed" if notes else "converted", notes, dataset))
    for each in conversion.datasets.values():
        is_unfinished = each.node.unique_id in left_out
        if not is_unfinished:
            each.settings = [setting for setting in each.settings if setting.part.node not in left_out]
        (outcome.unfinished if is_unfinished else outcome.datasets).append(each)
    outcome.reports += [_report(node, "left_out", [_DISABLED], None) for node in manifest.disabled]
    outcome.reports += _macro_reports(conversion)
    return outcome


def _convert(conversion: Conversion, node: Node) -> str:
    if node.config.get("enabled") is False:
        raise CannotConvertError(_DISABLED)
    if node.resource_type not in _CONVERTERS:
        raise CannotConvertError(_WITHOUT_COUNTERPART.get(node.resource_type, "FORGE has nothing of this kind."))
    dataset = _CONVERTERS[node.resource_type](conversion, node) or conversion.names.of(node)
    conversion.note(node, (note for setting, note in _IGNORED_SETTINGS.items() if node.config.get(setting)))
    return dataset


def _needed(conversion: Conversion, node: Node) -> list[Node]:
    if node.resource_type not in _CONVERTERS:
        return []
    seed = conversion.manifest.seed_for(node) if node.resource_type == "source" else None
    return [seed] if seed else conversion.manifest.parents(node)


def _in_order(conversion: Conversion) -> Iterator[Node]:
    """Yield each node after those that it needs."""
    nodes = conversion.manifest.nodes
    graph = {key: [other.unique_id for other in _needed(conversion, nodes[key])] for key in nodes}
    return (nodes[key] for key in TopologicalSorter(graph).static_order())


def _report(node: Node, status: Status, notes: list[str], dataset: str | None) -> NodeReport:
    return NodeReport(node.unique_id, node.name, node.resource_type, status, " ".join(notes), tuple(notes), dataset)


def _macro_reports(conversion: Conversion) -> Iterator[NodeReport]:
    """Report the project's own macros. dbt has written out those that its queries call."""
    manifest = conversion.manifest
    nodes = manifest.of_kind("model", "snapshot", "test")
    called = {macro.unique_id for node in nodes for macro in manifest.macros_called_by(node)}
    for key, macro in manifest.macros.items():
        if macro.package_name != manifest.project_name:
            continue
        status: Status = "changed" if key in called else "left_out"
        if key in called:
            note = "Its SQL is written out wherever it was called. To share that again, write a CREATE MACRO."
        else:
            note = "No query calls it. If it is an operation, move it to a Dagster job."
        yield NodeReport(key, macro.name, "macro", status, note, (note,), None)
