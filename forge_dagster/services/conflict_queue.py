"""The conflicts that still need a person's decision."""

from collections.abc import Iterable

from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.services.journal import JournalEntry
from forge_dagster.services.session import Session

CONFLICT_ORDER = "type, object, property, id"


def open_conflicts_sql(session: Session, journal: Iterable[JournalEntry]) -> str:
    """Return forge.conflicts without those whose decision waits for the next build. A masked one has no id."""
    decided = [entry.conflict["id"] for entry in journal if entry.conflict and entry.state == "pending"]
    conflicts = session.table_sql(Namespace.FORGE.table("conflicts"))
    return f"FROM ({conflicts}) WHERE id IS NULL OR id NOT IN {literal(decided)}::TEXT[]"
