"""Looks up the names under which objects are shown, and the objects that records belong to."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.pipeline.masking import MASK
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.session import Session

#: Besides its key, an object is shown with the first of these properties that has a value.
_LABEL_PROPERTIES = ("name", "title", "label")

#: An object's type and key.
ObjectId = tuple[str, str]


def label_of(values: Mapping[str, Any]) -> str | None:
    """Return the name to show for an object with these values, if it has one that is not masked."""
    return next((values[name] for name in _LABEL_PROPERTIES if values.get(name) not in (None, MASK)), None)


def labels_of(session: Session, wanted: Iterable[tuple[str, str | None]]) -> dict[ObjectId, str | None]:
    """Return the labels of some objects. Those that the caller may not read are left out."""
    keys_by_type = defaultdict(list)
    for type_, key in wanted:
        if key is not None:
            keys_by_type[type_].append(key)
    labels: dict[ObjectId, str | None] = {}
    for type_, keys in keys_by_type.items():
        table = Namespace.OBJECTS.table(type_)
        if table not in session.tables.published or not session.policy.can_read(table):
            continue
        objects = VisibleObjects.of(session, type_)
        if properties := [prop for prop in objects.properties if prop.name in _LABEL_PROPERTIES]:
            labels |= {(type_, key): label_of(values) for key, values in objects.values_of(keys, properties).items()}
    return labels


def objects_of_records(session: Session, type_: str, records: Iterable[str]) -> dict[str, str]:
    """Return the key of the object that each record belongs to, unless the records or the keys are masked."""
    names = sorted(set(records))
    table = Namespace.OBJECTS.table(type_)
    if not names or table not in session.tables.published or not session.policy.can_read(table):
        return {}
    mask = session.policy.mask_of(table)
    if mask.record or mask.key:
        return {}
    identity = session.tables.published[table].identity_sql()
    return dict(session.engine.rows(f"SELECT record, object::TEXT FROM ({identity}) WHERE record IN {literal(names)}"))
