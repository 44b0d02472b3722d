"""Turns a snapshot into a view of a source's history, with the columns that dbt adds."""

import re

from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.draft import Dataset
from forge_dagster.dbt_import.manifest import Node
from forge_dagster.dbt_import.references import sql_name
from forge_dagster.dbt_import.report import CannotConvertError
from forge_dagster.dbt_import.seeds import read_seed
from forge_dagster.dbt_import.sources import fetch_from_database
from forge_dagster.dbt_import.templates import own_sql

_NO_SOURCE = (
    "FORGE keeps the history of sources only, and this selects from something else. "
    "Give the source beneath it a key, and select from history.NAME."
)


def convert_snapshot(conversion: Conversion, node: Node) -> None:
    written = node.config.get("unique_key") or []
    key = [column.strip('"`') for column in ([written] if isinstance(written, str) else written)]
    updated_at = node.config.get("updated_at") if node.config.get("strategy") == "timestamp" else None
    if not key or not all(re.fullmatch(r"\w+", column) for column in (*key, updated_at or "none")):
        raise CannotConvertError("Its unique_key or updated_at is an expression. Name plain columns in dbt.")
    source = _source_with_history(conversion, node, key)
    dataset = conversion.new_dataset(node)
    dataset.files[".sql"] = _history_sql(node, source.name, key, updated_at).encode()
    dataset.add("view", True)
    conversion.note(
        node,
        [
            f"It reads history.{source.name}, which starts with the first build. Earlier history is not carried: "
            "to keep it, declare dbt's table as a source.",
            "A change in any column makes a new version, and a row that is gone ends its last one.",
        ],
    )
    if node.config.get("hard_deletes") == "new_record":
        conversion.note(node, ["A deletion adds no row, so dbt_is_deleted is always 'False'."])


def _source_with_history(conversion: Conversion, node: Node, key: list[str]) -> Dataset:
    """Return the source whose rows the snapshot selects, which is a new one unless that serves only snapshots."""
    manifest, sql = conversion.manifest, own_sql(node)
    parents = [manifest.seed_for(parent) or parent for parent in manifest.parents(node)]
    code = " ".join(re.sub(r"--.*|/\*(?s:.*?)\*/", "", sql).lower().split())
    selects_all = len(parents) == 1 and code == f"select * from {manifest.parents(node)[0].relation_name.lower()}"
    existing = conversion.datasets.get(conversion.names.of(parents[0])) if selects_all else None
    # A key keeps one row for each of its values. That must not change what a model reads or a test finds.
    is_read = any(parents[0] in manifest.parents(other) for other in manifest.of_kind("model", "test") if existing)
    if existing and existing.source and not is_read and existing.source.setdefault("key", key) == key:
        return existing

    source = Dataset(node, conversion.names.source_of(node), conversion.names.folder_of(node))
    if selects_all and parents[0].resource_type == "seed":
        seed, folder = read_seed(conversion, parents[0]), f"data/{source.name}"
        source.landing_files[f"{folder}/1.csv"] = seed.content
        source.source = {"path": f"{folder}/*.csv", "mode": "snapshot", "read": seed.read, "columns": seed.columns}
        conversion.note(node, [f"It no longer follows the seed {parents[0].name}. Add each new version to {folder}/."])
    elif parents and all(parent.resource_type == "source" for parent in parents):
        fetch_from_database(conversion, source, parents[0], None if selects_all else sql.strip())
    else:
        raise CannotConvertError(_NO_SOURCE)
    source.source = {**(source.source or {}), "key": key}
    conversion.datasets[source.name] = source
    return source


def _history_sql(node: Node, source: str, key: list[str], updated_at: str | None) -> str:
    keys = ", ".join(map(sql_name, key))
    valid_from, valid_to = "_from::TIMESTAMP", "_to::TIMESTAMP"
    if updated_at:
        valid_from = sql_name(updated_at)
        valid_to = f"coalesce(lead({valid_from}) OVER (PARTITION BY {keys} ORDER BY _from), {valid_to})"
    if open_end := node.config.get("dbt_valid_to_current"):
        valid_to = f"coalesce({valid_to}, {open_end})"
    added = {
        "dbt_scd_id": f"md5(concat_ws('|', {keys}, {valid_from}))",
        "dbt_updated_at": valid_from,
        "dbt_valid_from": valid_from,
        "dbt_valid_to": valid_to,
    }
    if node.config.get("hard_deletes") == "new_record":
        added["dbt_is_deleted"] = "'False'"
    renamed = node.config.get("snapshot_meta_column_names") or {}
    columns = "".join(f",\n    {sql} AS {sql_name(renamed.get(name) or name)}" for name, sql in added.items())
    return f"SELECT\n    * EXCLUDE (_from, _to){columns}\nFROM history.{sql_name(source)}\n"
