"""The Avro schemas of manifests and manifest lists, as version 2 of Iceberg's specification gives them.

They are those of a table without partitions. Readers find each field by its `field-id`.
"""

from typing import Any

from fastavro import parse_schema

_Json = dict[str, Any]


def _required(field_id: int, name: str, type_: str | _Json) -> _Json:
    return {"name": name, "field-id": field_id, "type": type_}


def _optional(field_id: int, name: str, type_: str | _Json) -> _Json:
    return {"name": name, "field-id": field_id, "type": ["null", type_], "default": None}


def _record(name: str, *fields: _Json) -> _Json:
    return {"type": "record", "name": name, "fields": list(fields)}


def _list(element_id: int, type_: str | _Json) -> _Json:
    return {"type": "array", "element-id": element_id, "items": type_}


def _by_column(key_id: int, type_: str) -> _Json:
    """Return a map from field ids to values. Avro's own maps have only text keys, so it is a list of pairs."""
    value_id = key_id + 1
    pair = _record(f"k{key_id}_v{value_id}", _required(key_id, "key", "int"), _required(value_id, "value", type_))
    return {"type": "array", "logicalType": "map", "items": pair}


_DATA_FILE = _record(
    "r2",
    _required(134, "content", "int"),
    _required(100, "file_path", "string"),
    _required(101, "file_format", "string"),
    _required(102, "partition", _record("r102")),
    _required(103, "record_count", "long"),
    _required(104, "file_size_in_bytes", "long"),
    _optional(108, "column_sizes", _by_column(117, "long")),
    _optional(109, "value_counts", _by_column(119, "long")),
    _optional(110, "null_value_counts", _by_column(121, "long")),
    _optional(137, "nan_value_counts", _by_column(138, "long")),
    _optional(125, "lower_bounds", _by_column(126, "bytes")),
    _optional(128, "upper_bounds", _by_column(129, "bytes")),
    _optional(131, "key_metadata", "bytes"),
    _optional(132, "split_offsets", _list(133, "long")),
    _optional(135, "equality_ids", _list(136, "long")),
    _optional(140, "sort_order_id", "int"),
)
_PARTITION_SUMMARY = _record(
    "r508",
    _required(509, "contains_null", "boolean"),
    _optional(518, "contains_nan", "boolean"),
    _optional(510, "lower_bound", "bytes"),
    _optional(511, "upper_bound", "bytes"),
)

MANIFEST_ENTRY = parse_schema(
    _record(
        "manifest_entry",
        _required(0, "status", "int"),
        _optional(1, "snapshot_id", "long"),
        _optional(3, "sequence_number", "long"),
        _optional(4, "file_sequence_number", "long"),
        _required(2, "data_file", _DATA_FILE),
    )
)
MANIFEST_FILE = parse_schema(
    _record(
        "manifest_file",
        _required(500, "manifest_path", "string"),
        _required(501, "manifest_length", "long"),
        _required(502, "partition_spec_id", "int"),
        _required(517, "content", "int"),
        _required(515, "sequence_number", "long"),
        _required(516, "min_sequence_number", "long"),
        _required(503, "added_snapshot_id", "long"),
        _required(504, "added_files_count", "int"),
        _required(505, "existing_files_count", "int"),
        _required(506, "deleted_files_count", "int"),
        _required(512, "added_rows_count", "long"),
        _required(513, "existing_rows_count", "long"),
        _required(514, "deleted_rows_count", "long"),
        _optional(507, "partitions", _list(508, _PARTITION_SUMMARY)),
        _optional(519, "key_metadata", "bytes"),
    )
)
