"""FORGE writes Iceberg's files itself. These tests hold them against what pyiceberg makes of the same input."""

import json
from pathlib import Path

import pytest
from projects import ORDERS
from pyiceberg import types
from pyiceberg.conversions import from_bytes, to_bytes
from pyiceberg.schema import Schema as TheirSchema
from pyiceberg.table import update
from pyiceberg.table.metadata import TableMetadataUtil
from pyiceberg.table.snapshots import UpdateMetrics

from forge_dagster.core.column_stats import parse_bound
from forge_dagster.core.tables import Field
from forge_dagster.store.iceberg.column_types import encode_bound, highest_field_id, schema_fields
from forge_dagster.store.iceberg.metadata import PREVIOUS_VERSIONS, Commit, Schema, Snapshot, TableMetadata
from forge_dagster.store.iceberg.rest_catalog import _updates

BOUNDS = {
    "BOOLEAN": ["true", "false"],
    "INTEGER": ["0", "-2147483648", "2147483647"],
    "BIGINT": ["-9223372036854775808", "7"],
    "DOUBLE": ["-0.0", "1e300", "inf"],
    "DATE": ["1969-12-31", "0001-01-01", "9999-12-31"],
    "TIME": ["00:00:00", "23:59:59.999999"],
    "TIMESTAMP": ["1969-12-31 23:59:59.999999", "9999-12-31 23:59:59.999999"],
    "TIMESTAMP WITH TIME ZONE": ["2024-02-29 10:00:00.5+00", "1900-01-01 00:00:00+00"],
    "VARCHAR": ["", "ä😀"],
    "DECIMAL(9,2)": ["0.00", "1.27", "1.28", "-1.28", "-1.29", "-9999999.99"],
    "DECIMAL(38,10)": ["9" * 28 + "." + "9" * 10, "-" + "9" * 28 + ".0000000001"],
}


def their_schema(*fields):
    return TheirSchema.model_validate_json(Schema(fields=schema_fields(fields)).to_json())


@pytest.mark.parametrize(("type_", "text"), [(type_, text) for type_, texts in BOUNDS.items() for text in texts])
def test_a_bound_means_the_same_to_pyiceberg(type_, text):
    their_type = their_schema(Field(1, "c", type_)).find_type(1)
    theirs = to_bytes(their_type, parse_bound(text, type_))
    assert from_bytes(their_type, encode_bound(text, type_)) == from_bytes(their_type, theirs)


def test_a_decimal_bound_takes_as_few_bytes_as_hold_it():
    encoded = [encode_bound(text, "DECIMAL(9,2)").hex() for text in ("0.00", "1.27", "1.28", "-1.28", "-1.29")]
    assert encoded == ["00", "7f", "0080", "80", "ff7f"]


def test_nested_fields_are_numbered_depth_first():
    fields = Field(3, "s", "STRUCT(a INTEGER[], m MAP(VARCHAR, DECIMAL(9,2)), z DATE)"), Field(1, "n", "BIGINT")
    schema = their_schema(*fields)
    names = {field_id: schema.find_column_name(field_id) for field_id in range(3, 10)}
    assert list(names.values()) == ["s", "s.a", "s.a.element", "s.m", "s.m.key", "s.m.value", "s.z"]
    assert (schema.find_type(8), highest_field_id(fields)) == (types.DecimalType(9, 2), 9)
    # A schema that pyiceberg has written is recognised, and not added a second time.
    assert json.loads(schema.model_dump_json())["fields"] == schema_fields(fields)


def test_commits_lead_to_the_same_metadata_as_in_pyiceberg():
    unknown = {"statistics": [{"snapshot-id": 1, "statistics-path": "p", "file-size-in-bytes": 1,
                               "file-footer-size-in-bytes": 1, "blob-metadata": []}]}  # fmt: skip
    ours = TableMetadata(location="/t", properties={PREVIOUS_VERSIONS: "2"}, last_updated_ms=5, **unknown)
    theirs = TableMetadataUtil.parse_raw(ours.to_json())
    for number in range(1, 6):
        snapshot = Snapshot(
            snapshot_id=number,
            parent_snapshot_id=ours.current_snapshot_id,
            sequence_number=number,
            timestamp_ms=1000 * number,
            manifest_list=f"/t/{number}.avro",
            summary={"operation": "append"},
            schema_id=number,
        )
        schema = Schema(schema_id=number, fields=schema_fields([Field(number, "c", "DATE")]))
        commit = Commit({"n": str(number)}, snapshot, {}, schema, number, expired=[number - 2] if number > 2 else [])
        ours = ours.after(commit, f"/t/{number}.json")
        theirs = update.update_table_metadata(theirs, tuple(_updates(commit)), metadata_location=f"/t/{number}.json")
        assert TableMetadataUtil.parse_raw(ours.to_json()).model_dump() == theirs.model_dump()
    assert ([each.snapshot_id for each in ours.snapshots], ours.statistics, len(ours.metadata_log)) == ([4, 5], [], 2)


@pytest.fixture
def with_deletes(shop):
    shop.write({"data/orders/0.csv": ORDERS + "".join(f"{i},1,1.00,paid\n" for i in range(10, 300))}).build("orders")
    shop.write({"data/orders/2.csv": ORDERS + "10,1,2.00,paid\n"}).build("orders")
    return shop


def test_a_snapshot_counts_its_changes_as_pyiceberg_does(with_deletes):
    with_deletes.write({"data/orders/3.csv": ORDERS + "".join(f"{i},2,1.00,paid\n" for i in range(10, 200))})
    with_deletes.build("orders")
    table = with_deletes.project.catalog().load_table("datasets.orders")
    for snapshot in table.snapshots():
        metrics = UpdateMetrics()
        for manifest in snapshot.manifests(table.io):
            for entry in manifest.fetch_manifest_entry(table.io, discard_deleted=False):
                if entry.status.name == "ADDED":
                    metrics.add_file(entry.data_file)
                elif entry.status.name == "DELETED":
                    metrics.remove_file(entry.data_file)
        counts = snapshot.summary.additional_properties.items()
        assert {name: n for name, n in counts if not name.startswith(("total-", "forge."))} == metrics.to_dict()
    assert "deleted-data-files" in table.current_snapshot().summary.additional_properties


def test_a_manifest_without_its_records_does_not_bring_deleted_rows_back(with_deletes):
    table = with_deletes.project.catalog().load_table("datasets.orders")
    data_manifest, _ = table.current_snapshot().manifests(table.io)
    file = Path(data_manifest.manifest_path.removeprefix("file://"))
    content = file.read_bytes()
    # An Avro file's header ends with the same 16 bytes as the file.
    file.write_bytes(content[: content.index(content[-16:]) + 16])
    with_deletes.write({"data/orders/3.csv": ORDERS + "1000,2,1.00,paid\n"}).build("orders")
    assert len(with_deletes.project.catalog().load_table("datasets.orders").scan().to_arrow()) == with_deletes.value(
        "SELECT count(*) FROM orders"
    )
