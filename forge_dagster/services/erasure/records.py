"""Finds every record that belongs to some objects, in all states and on all branches.

That is the records which an object has now, and those which it had when they left their sources. A record that was
merged into it by mistake, and has been split off since, is somebody else's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.wording import format_list
from forge_dagster.erasure.targets import Owned
from forge_dagster.ontology.live import LiveType
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.ontology.records.mapping_queries import MappingQueries
from forge_dagster.ontology.versions.record_migration import RecordMigrator
from forge_dagster.services.erasure.source_rows import has_expired, mapped_datasets
from forge_dagster.sql.engine import Engine, values_sql
from forge_dagster.sql.keyed_hashes import text_table
from forge_dagster.store.history import History


def states_of_type(engine: Engine, history: History, table: str) -> list[PublishedType]:
    """Return each branch's states of a type, the newest first and production's before the others.

    A branch's present state also has the objects that actions have created since.
    """
    found: list[PublishedType] = []
    for branch in history.branches:
        ledger, state = history.ledger(branch), history.heads[branch].states.get(table)
        if state and is_object_state(state):
            found.append(LiveType(engine, ledger, state, until=ledger.last_decision_id()))
        own = {each.state.id: each.state for each in history.publications[table] if each.branch == branch}
        earlier = (each for each in reversed(own.values()) if each != state and is_object_state(each))
        found += [PublishedType(engine, ledger, each) for each in earlier]
    return found


@dataclass
class Found:
    """The records and the keys of some objects, each with the number of its object."""

    records: Owned = field(default_factory=dict)
    keys: Owned = field(default_factory=dict)


def find_records(states: Sequence[PublishedType], given_keys: Sequence[str]) -> Found:
    """Raise if a key has never been that of an object."""
    found, searched = Found(), list[PublishedType]()
    missing: Owned = {key: number for number, key in enumerate(given_keys)}
    known_keys: Owned = {}
    for published in states:
        if searched and _has_other_keys(published, searched[-1].model):
            known_keys = {}
        elif searched and published.claims_sql == searched[-1].claims_sql:
            continue
        members = _members(published, missing | known_keys, found.records)
        elsewhere = _records_in(searched, [record for record, *_ in members if record not in found.records])
        for record, key, number in members:
            if record not in elsewhere:
                found.records.setdefault(record, number)
                known_keys.setdefault(key, number)
        found.keys |= known_keys
        numbers = set(found.records.values())
        missing = {key: number for key, number in missing.items() if number not in numbers and key not in known_keys}
        searched.append(published)
    if missing := {key: number for key, number in missing.items() if not _is_alias_of(states[0], key, found.keys)}:
        name = states[0].model.name
        quoted = format_list([f'"{key}"' for key in missing])
        message = f"There is no {name} {quoted}, and there never was."
        raise ForgeError(message, hint="Nothing is erased.", code=ErrorCode.NOT_FOUND, fields={"type": name})
    found.records = _rejected_records(states, found.keys) | found.records
    return found


def _rejected_records(states: Sequence[PublishedType], keys: Owned) -> Owned:
    """Return the records that give one of the keys, but of which no row was ever accepted."""
    records: Owned = {}
    seen = set()
    for published in states:
        engine, model = published.engine, published.model
        refused = published.pinned_state(model.side_table("refused"))
        if not refused or not refused.rows or refused.version in seen or _has_other_keys(published, states[0].model):
            continue
        seen.add(refused.version)
        for mapping, dataset in mapped_datasets(published):
            if has_expired(dataset):
                continue
            is_refused = f"{mapping.record_id_sql} IN (SELECT record FROM ({engine.scan(refused)}))"
            rows = f"FROM ({engine.scan(dataset.state)}) WHERE {is_refused}"
            mapped = MappingQueries(engine, model, mapping, dataset.state.columns).checked_rows_sql(rows)
            has_key = f"({_owned_sql(keys)}) k ON {model.key_properties[0].value_column}::TEXT = k.value"
            records |= dict(engine.rows(f"SELECT record, k.number FROM ({mapped}) JOIN {has_key}"))
    accepted = _records_in(states, list(records))
    return {record: number for record, number in records.items() if record not in accepted}


def _is_alias_of(published: PublishedType, key: str, keys: Owned) -> bool:
    return published.canonical_key(key) in keys


def _has_other_keys(published: PublishedType, other: TypeModel) -> bool:
    older, newer = sorted((published.model, other), key=lambda model: model.number)
    return not newer.descends_from(older) or RecordMigrator(published.engine, newer, older.number).changes_keys


def _owned_sql(owned: Mapping[str, int | None]) -> str:
    return values_sql({"value": TEXT, "number": "INTEGER"}, owned.items())


def _members(published: PublishedType, keys: Owned, records: Owned) -> list[tuple[str, str, int]]:
    """Return each record of the objects that have one of these keys or records, with its own key and the number."""
    engine, prop = published.engine, published.model.key_properties[0]
    claims = f"SELECT record, object, {prop.value_column} AS key FROM ({published.claims_sql})"
    typed = f"SELECT TRY_CAST(value AS {prop.type}) AS key, number FROM ({_owned_sql(keys)}) WHERE key::TEXT = value"
    if aliases := published.scan_pinned(published.model.side_table("aliases")):
        typed = f"SELECT coalesce(object, key) AS key, number FROM ({typed}) LEFT JOIN ({aliases}) USING (key)"
    by_record = f"SELECT object, number FROM ({claims}) JOIN ({_owned_sql(records)}) ON record = value"
    both = f"{typed} UNION ALL {by_record}" if records else typed
    objects = engine.materialize(f"SELECT key AS object, min(number) AS number FROM ({both}) GROUP BY key")
    return engine.rows(f"SELECT DISTINCT record, key::TEXT, number FROM ({claims}) JOIN {objects} USING (object)")


def _records_in(states: Sequence[PublishedType], records: Sequence[str]) -> set[str]:
    present: set[str] = set()
    for published in states if records else ():
        wanted = text_table(published.engine, records)
        query = f"SELECT DISTINCT record FROM ({published.records_sql}) WHERE record IN (FROM {wanted})"
        present.update(record for (record,) in published.engine.rows(query))
    return present


def find_link_records(states: Sequence[PublishedType], type_name: str, of_type: Found) -> Owned:
    """Return the records of a many-to-many link that have one of the objects at either end."""
    records: Owned = {}
    for published in states:
        for prop in published.model.key_properties:
            if prop.target and prop.target.name == type_name:
                ends = [(prop.value_column, of_type.keys)]
                ends += [(prop.target_record_column, of_type.records)] if prop.by_record else []
                for column, owned in ends:
                    joined = f"({published.records_sql}) JOIN ({_owned_sql(owned)}) ON {column}::TEXT = value"
                    records |= dict(published.engine.rows(f"SELECT record, number FROM {joined}"))
    return records
