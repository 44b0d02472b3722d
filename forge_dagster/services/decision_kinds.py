"""The kinds of decision that are about objects, and the table that people know a decision by."""

from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.store.records import Decision

#: A person chose one of the candidates of a conflict.
CONFLICT = "conflict"
#: A person said that two records are one object, or that they are not.
CONFIRM, REJECT = "confirm", "reject"
MATCH_KINDS = (CONFIRM, REJECT)


def decided_table(decision: Decision) -> str:
    """Return the table that a decision is shown under.

    A match is stored under the private `records.Type`, whose step applies it. People know that as `objects.Type`.
    """
    table = TableName.parse(decision.dataset)
    if table.namespace is Namespace.RECORDS:
        return table.in_namespace(Namespace.OBJECTS)
    return decision.dataset
