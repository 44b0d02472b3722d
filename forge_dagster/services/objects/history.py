"""The statements about one object: who said what, when it was valid, and when it was known."""

from typing import Any

from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.versions.history import HistoryInVersion
from forge_dagster.services.access.masking_sql import mask_statements_sql
from forge_dagster.services.objects.visible import VisibleObjects

_ORDER = "property, known_from, valid_from NULLS FIRST, record, value, valid_to, known_to"


def statements_about(objects: VisibleObjects, key: str, *, limit: int, offset: int = 0) -> list[dict[str, Any]]:
    """Return the rows of `statements.Type` for one object, which need not exist any more.

    They are all in the caller's version, and their values are text.
    """
    session, table = objects.session, objects.model.table
    marked = mask_of_type(session.policy.masked_columns, objects.model).properties
    history = HistoryInVersion(
        objects.published, session.time.head.entry, objects.present_key(key), objects.version.number, marked
    )
    statements = history.query(session.time.valid)
    visible = mask_statements_sql(session.engine, statements, session.policy.mask_of(table))
    rows = session.engine.records(
        f"SELECT * EXCLUDE (object) FROM ({visible}) ORDER BY {_ORDER} LIMIT {limit} OFFSET {offset}"
    )
    if not rows and not offset and not session.engine.exists(statements):
        raise objects.not_found(key)
    return rows
