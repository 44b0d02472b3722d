"""Reads tables at their addresses, without a command of FORGE that would first bring them up to date."""

from collections import Counter

from pyiceberg.table import StaticTable

from forge_dagster.store.iceberg.fileio import file_io_properties


def table_at_address(scratch, name):
    store = scratch.project._workspace.store
    return StaticTable.from_metadata(store.address_of(name), file_io_properties(store.s3))


def rows_at_address(scratch, name):
    return Counter(tuple(row.values()) for row in table_at_address(scratch, name).scan().to_arrow().to_pylist())


def assert_addresses_agree(scratch, *names):
    for name in names:
        assert rows_at_address(scratch, name) == Counter(scratch.rows(f"FROM {name}")), name
