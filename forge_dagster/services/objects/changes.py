"""The change feed: how the objects of a type differ between two points in time, as one caller sees them.

No log of events is kept. The objects of both times are compared, so it makes no difference whether a delivery, an
action, a merge, a migration, a rollback or the clock has changed them, and none of these can be missed. An erasure
changes the earlier time as well, so it alone has to name the objects that it touched.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.digest import digest
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import version_table
from forge_dagster.ontology.live import LiveType
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.sql.engine import empty_table_sql


@dataclass(frozen=True)
class Copy:
    """What a consumer has: the objects of one time, in one form."""

    time: PointInTime
    version: int
    #: From `form_of`.
    form: str
    #: The keys of the objects that have since been erased, or changed by an erasure.
    erased: Sequence[str] = ()


@dataclass(frozen=True)
class Change:
    key: str
    change: Literal["added", "changed", "removed", "merged"]
    #: All values of an object that is added or changed.
    properties: dict[str, Any] | None = None
    #: The key of the object that a merged one is now a part of.
    into: str | None = None


def form_of(objects: VisibleObjects) -> str:
    """Return a digest of the properties that the caller sees. When it changes, so does every object."""
    return digest(objects.version.number, [(prop.name, prop.type) for prop in objects.properties])[:16]


def changes_since(objects: VisibleObjects, copy: Copy | None, *, after_key: str | None, limit: int) -> list[Change]:
    """Return what turns a copy into these objects, in the order of the keys as text. None is an empty copy."""
    objects.require_keys()
    found = _differences(objects, copy, after_key, limit)
    if erased := [key for key in copy.erased if after_key is None or key > after_key][:limit] if copy else []:
        remaining = objects.read(erased, ())
        by_key = {key: (key, True, key in remaining) for key in erased} | {each[0]: each for each in found}
        found = sorted(by_key.values())[:limit]
    present = objects.read([key for key, _, exists in found if exists], objects.properties)
    merged = _merged_into(objects, [key for key, _, exists in found if not exists])
    changes = []
    for key, existed, exists in found:
        if exists:
            changes.append(Change(key, "changed" if existed else "added", present[key]))
        else:
            changes.append(Change(key, "merged", into=merged[key]) if key in merged else Change(key, "removed"))
    return changes


def _differences(
    objects: VisibleObjects, copy: Copy | None, after_key: str | None, limit: int
) -> list[tuple[str, bool, bool]]:
    """Return the key of each object that differs, whether the copy has it, and whether it exists."""
    after = _compared_sql(objects)
    if copy is None:
        before = empty_table_sql({"key": TEXT, "content": "INTEGER"})
        differs = "true"
    elif copy.form != form_of(objects):
        before, differs = _keys_sql(objects, copy), "true"
    else:
        earlier = VisibleObjects.of(objects.session.at(copy.time), f"{objects.model.name}@{copy.version}")
        keys = _candidates(earlier, objects)
        if keys == []:
            return []
        before, after = _compared_sql(earlier, objects, keys), _compared_sql(objects, keys=keys)
        differs = "b.content IS DISTINCT FROM a.content"
    is_later = "true" if after_key is None else f"key > {literal(after_key)}"
    return objects.session.engine.rows(
        f"SELECT key, b.key IS NOT NULL, a.key IS NOT NULL "
        f"FROM (FROM ({before}) WHERE {is_later}) b FULL JOIN (FROM ({after}) WHERE {is_later}) a USING (key) "
        f"WHERE {differs} ORDER BY 1 LIMIT {limit}"
    )


def _compared_sql(objects: VisibleObjects, like: VisibleObjects | None = None, keys: list[str] | None = None) -> str:
    """Return the query for each object's `key` and `content`. That holds the properties which `like` shows."""
    content = ", ".join(ident(prop.name) for prop in (like or objects).properties)
    rows = objects.sql if keys is None else objects.with_keys_sql(keys)
    return f"SELECT {ident(objects.key.name)}::TEXT AS key, row({content}) AS content FROM ({rows})"


def _keys_sql(objects: VisibleObjects, copy: Copy) -> str:
    """Return the query for the keys in a copy of another form. The caller may no longer read the rest of it."""
    session, table = objects.session.at(copy.time), objects.model.table
    session.policy.require_lookup(table)
    key = session.tables.published[table].model.versions[copy.version - 1].keys[0]
    return f"SELECT {ident(key)}::TEXT AS key FROM ({session.tables.queries[version_table(table, copy.version)]()})"


def _candidates(earlier: VisibleObjects, later: VisibleObjects) -> list[str] | None:
    """Return the only keys that can differ, if nothing but actions lies between two times. Otherwise return None."""
    before, after = earlier.published, later.published
    if not (isinstance(before, LiveType) and isinstance(after, LiveType) and later.has_present_keys):
        return None
    then, now = earlier.session.time.valid, later.session.time.valid
    if before.state.id != after.state.id or not (before.is_stored_for(then) and after.is_stored_for(now)):
        return None
    old, new = before.pending_objects(then), after.pending_objects(now)
    return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]


def _merged_into(objects: VisibleObjects, keys: list[str]) -> dict[str, str]:
    """Return the existing object that each of these keys has become an alias of."""
    aliases = objects.published.scan_pinned(objects.model.side_table("aliases"))
    if not keys or aliases is None or not objects.has_present_keys:
        return {}
    query = f"SELECT key::TEXT, object::TEXT FROM ({aliases}) WHERE key::TEXT IN {literal(keys)} AND key <> object"
    targets = dict(objects.session.engine.rows(query))
    existing = objects.read(list(targets.values()), ())
    return {key: target for key, target in targets.items() if target in existing}
