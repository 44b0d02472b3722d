"""Tells the warehouse's files of tables from all others, and finds those that no recorded state needs."""

import re
from collections.abc import Iterable

from forge_dagster.store.store import Store

#: The name of a table's file, or of the copy that was made of it when the project moved.
_TABLE_FILE = re.compile(r"[0-9a-f]{20}(-moved)?\.parquet")


def unused_table_files(store: Store, paths: Iterable[str]) -> list[str]:
    """Return those of some listed files that belong to a table, but to none of its states.

    The ledger is asked after the files were listed, so a file that a build has published in between counts as used.
    """
    used = store.ledger.all_paths()
    return [
        path
        for path in paths
        if _TABLE_FILE.fullmatch(path.rpartition("/")[2]) and path.replace("-moved.parquet", ".parquet") not in used
    ]
