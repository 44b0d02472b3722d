"""Shows a source's deliveries on its raw asset.

The asset has no partitions. Dagster starts a run for each set of partitions, so "Materialize all" would start one for
each source. The deliveries are still kept as dynamic partitions, by which users can partition assets of their own.
"""

import re
from collections.abc import Sequence
from typing import Any

import dagster as dg

from forge_dagster.build.page_paths import dagster_name
from forge_dagster.store.records import Delivery

#: How many of the newest deliveries an event lists.
_LISTED = 20
#: Dagster adds dynamic partitions in one SQL statement, which takes only so many values.
_KEYS_PER_STATEMENT = 500


def delivery_metadata(deliveries: Sequence[Delivery]) -> dict[str, Any]:
    """Return the number of deliveries, and a table of the newest."""
    columns = [dg.TableColumn("number", "int"), dg.TableColumn("file"), dg.TableColumn("rows", "int")]
    records = [
        dg.TableRecord({"number": delivery.number, "file": delivery.path, "rows": delivery.rows})
        for delivery in reversed(deliveries[-_LISTED:])
    ]
    return {
        "deliveries": len(deliveries),
        "newest deliveries": dg.MetadataValue.table(records, dg.TableSchema(columns)),
    }


def register_deliveries(instance: dg.DagsterInstance, project: str, deliveries: Sequence[Delivery]) -> None:
    """Add deliveries of one source to the dynamic partitions `PROJECT_SOURCE_deliveries`."""
    for start in range(0, len(deliveries), _KEYS_PER_STATEMENT):
        batch = deliveries[start : start + _KEYS_PER_STATEMENT]
        name = f"{dagster_name(project)}_{dagster_name(batch[0].source)}_deliveries"
        instance.add_dynamic_partitions(name, [_partition_key(delivery) for delivery in batch])


def _partition_key(delivery: Delivery) -> str:
    """Return a key such as "0002-orders/2.csv". Dagster allows neither three dots nor control characters in it."""
    path = re.sub(r"\.{3,}|[\0\a-\r]", "_", delivery.path.replace("...", "."))
    return f"{delivery.number:04}-{path}"
