from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from forge_dagster import transform


@transform(
    reads=["orders"],
    per=["customer_no"],
    lineage={"customer_no": ["orders.customer_no"], "revenue": ["orders.amount"], "tier": ["orders.amount"]},
)
def customer_value(orders: pa.Table, parameters: Mapping[str, Any]) -> pa.Table:
    """Each customer's revenue, and the tier that it earns."""
    totals = orders.group_by("customer_no").aggregate([("amount", "sum")])
    revenue = totals["amount_sum"]
    tier = pc.if_else(pc.greater_equal(revenue, parameters["key_account_revenue"]), "key account", "regular")
    return pa.table({"customer_no": totals["customer_no"], "revenue": revenue, "tier": tier})
