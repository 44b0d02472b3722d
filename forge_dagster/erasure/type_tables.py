"""Cleans the tables of one object type or many-to-many link: first its private tables, and then its objects."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from forge_dagster.core.caching import cached_property
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import IDENTITY_AUXILIARY, TableState
from forge_dagster.erasure.changed_records import ChangedRecords, CleanedDatasets, find_changed_records
from forge_dagster.erasure.match_model import erased_frequencies
from forge_dagster.erasure.table_files import Edit, EditFor, rewrite_states
from forge_dagster.ontology.model import records_table, side_table
from forge_dagster.ontology.objects.resolution import claims_at_sql, instant_sql
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.keyed_hashes import text_table
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.history import History, Publication
from forge_dagster.store.ledger.ledger import Ledger

#: The private tables of a type, besides its records.
SIDE_TABLES = (
    *("refused", "features", "edges", "aliases", "merges", "doubts", "reviews", "model"),
    *("withheld", "held", "conflicts", "unresolved"),
)


class CleanedStates(CleanedDatasets, Protocol):
    """What a type needs to know of the other tables."""

    def type_tables(self, name: str) -> "TypeTables": ...


class _CleanedLedger(Ledger):
    """Gives the states that objects pin as they are once they are cleaned."""

    def __init__(self, history: History, branch: str, states: CleanedStates) -> None:
        super().__init__(history.store.database, branch)
        self._cleaned = states

    def state(self, state_id: str) -> TableState:
        return self._cleaned.cleaned(state_id)


class TypeTables:
    """The tables of the type with this `name`. `named` are the records that are erased by name."""

    def __init__(self, engine: Engine, history: History, others: CleanedStates, name: str, named: set[str]) -> None:
        self._engine = engine
        self._history = history
        self._others = others
        self.name = name
        tables = (namespace.table(name) for namespace in (Namespace.OBJECTS, Namespace.LINKS))
        self.publications = [
            each for table in tables for each in history.publications[table] if is_object_state(each.state)
        ]
        self.records = ChangedRecords(named, gone=named)
        #: The keys of the objects that have been removed or changed, in the version of the last state that had them.
        self.touched_keys: set[str] = set()
        #: Whether the last state may differ from what a full build would give.
        self.needs_build = False

    def _published(self, publication: Publication, ledger: Ledger | None = None) -> PublishedType:
        return PublishedType(self._engine, ledger or self._history.ledger(publication.branch), publication.state)

    def find_changed_records(self) -> None:
        """Add the records that change with the datasets behind them. That may ask for the tables of other types."""
        models = [(each.entry.id, self._published(each).model) for each in self.publications]
        builds = [
            (each, next((model for at, model in models if at > each.entry.id), models[-1][1]))
            for each in (self._history.publications[records_table(self.name)] if models else ())
        ]
        self.records = found = find_changed_records(
            self._engine, self._history, self._others, self.records.named, builds
        )
        self.needs_build |= bool(found.removed - found.named or found.blanked)

    @property
    def is_affected(self) -> bool:
        return bool(self.records.removed or self.records.blanked)

    def _is_in(self, value: str, texts: Iterable[str]) -> str:
        return f"coalesce({value}::TEXT IN (FROM {text_table(self._engine, texts)}), false)"

    # The private tables

    @cached_property
    def own_keys(self) -> dict[int, set[str]]:
        """By the number of a version, the keys that the records which are gone gave in it."""
        keys: dict[int, set[str]] = defaultdict(set)
        seen: set[str] = set()
        for published in map(self._published, self.publications if self.records.gone else ()):
            files = tuple(file for file in published.records.files if file.path not in seen)
            seen.update(file.path for file in files)
            if files and not published.model.is_link:
                rows = self._engine.scan(replace(published.records, files=files, deletes=()))
                key = published.model.key_properties[0].value_column
                found = self._engine.rows(
                    f"SELECT DISTINCT {key}::TEXT FROM ({rows}) WHERE {self._is_in('record', self.records.gone)}"
                )
                keys[published.model.number].update(each for (each,) in found)
        # A version without a migration has no files of its own.
        for number in sorted({self._published(each).model.number for each in self.publications}):
            keys.setdefault(number, keys.get(number - 1, set()))
        return keys

    @cached_property
    def _unused_keys(self) -> set[str]:
        """Those of the keys that no other record has ever given."""
        keys = set().union(*self.own_keys.values())
        names = {self._published(each).model.key_properties[0].name for each in self.publications}
        for state in self._history.distinct_files(records_table(self.name)) if keys else ():
            for column in map(ident, state.columns.keys() & {f"v_{name}" for name in names}):
                is_other = f"{self._is_in(column, keys)} AND NOT {self._is_in('record', self.records.gone)}"
                query = f"SELECT {column}::TEXT FROM ({self._engine.scan(state)}) WHERE {is_other}"
                keys -= {key for (key,) in self._engine.rows(query)}
        return keys

    def clean_private_tables(self) -> dict[str, TableState]:
        """Return all states of the records and the side tables, by id."""
        cleaned: dict[str, TableState] = {}
        for table, edit_for in self._edits().items():
            states = self._history.states_of(table)
            new = rewrite_states(self._engine, table, states, edit_for) if self.is_affected else {}
            cleaned |= {state.id: new.get(state.id, state) for state in states}
            is_shared = table in (side_table(name, self.name) for name in ("reviews", "doubts", "held", "conflicts"))
            self.needs_build |= is_shared and any(cleaned[state.id] != state for state in states[-1:])
        return cleaned

    def _edits(self) -> dict[str, EditFor]:
        models = [self._published(each).model for each in self.publications]
        compared = {f"v_{name}" for each in models for name in each.identifying}
        unmatched = self.records.removed.union(
            *(own for column, own in self.records.blanked.items() if column in compared)
        )
        self.needs_build |= self.is_affected and any(each.crosswalk for each in models[-1:])

        def removing(records: set[str], *columns: str) -> EditFor:
            return lambda _: Edit(" OR ".join(self._is_in(column, records) for column in columns))

        def records(columns: Sequence[str]) -> Edit:
            blanks = {
                name: (self._is_in("record", own), "NULL")
                for name, own in self.records.blanked.items()
                if name in columns
            }
            return Edit(self._is_in("record", self.records.removed), blanks)

        def aliases(_: Sequence[str]) -> Edit:
            # Another object that was once merged into an erased one stands by itself then.
            named_keys = self._unused_keys if self.records.named else ()
            return Edit(self._is_in("key", self._unused_keys), {"object": (self._is_in("object", named_keys), "key")})

        def conflicts(_: Sequence[str]) -> Edit:
            has_candidate = f"list_has_any([c.record FOR c IN candidates], {literal(sorted(self.records.all))}::TEXT[])"
            return Edit(
                f"{has_candidate} OR type = {literal(self.name)} AND {self._is_in('object', self._unused_keys)}"
            )

        def model(_: Sequence[str]) -> Edit:
            # The count stays without its value, since all scores depend on the sum of the counts.
            is_erased = f"(of, value) IN (FROM {self._frequencies(frozenset(unmatched))})"
            return Edit(changes={"value": (is_erased, "uuid()::TEXT")})

        def with_objects(*objects: str) -> EditFor:
            pairs = removing(unmatched, "left_record", "right_record")
            return lambda columns: replace(
                pairs(columns), changes={name: (self._is_in(name, self._unused_keys), "NULL") for name in objects}
            )

        edits: dict[str, EditFor] = {
            **dict.fromkeys(("refused", "withheld", "held", "unresolved"), removing(self.records.all, "record")),
            "features": removing(unmatched, "record"),
            "edges": with_objects(),
            "aliases": aliases,
            "merges": with_objects("object"),
            "reviews": with_objects("left_object", "right_object"),
            "doubts": removing(self.records.gone, "subject"),
            "conflicts": conflicts,
            "model": model,
        }
        return {records_table(self.name): records, **{side_table(name, self.name): edits[name] for name in SIDE_TABLES}}

    def _frequencies(self, records: frozenset[str]) -> str:
        table, has_rivals = erased_frequencies(self._engine, map(self._published, self.publications), records)
        self.needs_build |= has_rivals
        return table

    # The objects

    def clean_objects(self, publication: Publication) -> TableState:
        """Return a state in which the objects of changed records, and those that refer to them, are resolved anew."""
        engine, old = self._engine, self._published(publication)
        model, state = old.model, publication.state
        conditions = [self._is_in("record", self.records.all)] if self.is_affected else []
        for prop in model.stored_properties:
            target = self._others.type_tables(prop.target.name) if prop.target else None
            if target and prop.target and (prop.by_record or prop.target.merges) and target.is_affected:
                conditions.append(self._is_in(prop.value_column, set().union(*target.own_keys.values())))
        if not conditions:
            return state
        ends = ", ".join(
            f"{prop.value_column if model.is_link else 'object'} AS {ident(prop.name)}" for prop in model.key_properties
        )
        claims = f"SELECT record, {ends}, object::TEXT AS _forge_object"
        affected = f"{claims} FROM ({old.claims_sql}) WHERE {' OR '.join(conditions)}"
        keys = engine.materialize(f"SELECT DISTINCT * EXCLUDE (record) FROM ({affected})")
        if not engine.exists(f"FROM {keys}"):
            return state

        records = f"SELECT record FROM ({claims} FROM ({old.claims_sql})) SEMI JOIN {keys} USING ({idents(model.keys)})"
        remaining = engine.materialize(f"FROM ({records}) WHERE NOT {self._is_in('record', self.records.removed)}")
        rows = f"FROM ({engine.scan(state)}) WHERE false"
        if engine.exists(f"FROM {remaining}"):
            new = self._published(publication, _CleanedLedger(self._history, publication.branch, self._others))
            moved = f"{claims} FROM ({new.claims_sql}) SEMI JOIN {remaining} USING (record)"
            engine.execute(f"INSERT INTO {keys} SELECT DISTINCT * EXCLUDE (record) FROM ({moved})")
            own = f"FROM ({new.claims_sql}) WHERE object::TEXT IN (SELECT _forge_object FROM {keys})"
            rows = new.resolver.objects_sql(new.resolver.resolve_sql(claims_at_sql(own, instant_sql(new.instant))))
        cleaned = TableWriter(engine, model.table).replace_keys(state, keys, model.keys, rows)
        if cleaned.change and cleaned is not state:
            key = ident(model.keys[0])
            self.touched_keys.update(
                each for (each,) in engine.rows(f"SELECT {key}::TEXT {engine.scan_change(cleaned.change)}")
            )
            self.needs_build |= bool(cleaned.change.added)
        return replace(cleaned, id=state.id, version=state.version)

    def with_clean_identity(self, states: Sequence[TableState]) -> Iterator[TableState]:
        """Yield some states of the objects, each with its table of identities cleaned."""
        identities = {each.id: each for state in states if (each := state.auxiliary.get(IDENTITY_AUXILIARY))}
        if self.is_affected:
            edit = Edit(
                self._is_in("record", self.records.removed),
                {"object": (self._is_in("object", self._unused_keys if self.records.named else ()), "NULL")},
            )
            identities = rewrite_states(
                self._engine, Namespace.IDENTITY.table(self.name), list(identities.values()), lambda _: edit
            )
        for state in states:
            own = state.auxiliary.get(IDENTITY_AUXILIARY)
            yield replace(state, auxiliary={IDENTITY_AUXILIARY: identities[own.id]} if own else {})

    @cached_property
    def erased_keys(self) -> dict[int, set[str]]:
        """By the number of a version, the keys under which no object is left in its last state."""
        last = {self._published(each).model.number: each for each in self.publications}
        erased = {}
        for number, keys in self.own_keys.items():
            published = self._published(last[number], _CleanedLedger(self._history, last[number].branch, self._others))
            key = published.model.key_properties[0].value_column
            is_used = f"{self._is_in('object', keys)} OR {self._is_in(key, keys)}"
            used = f"SELECT unnest([object, {key}])::TEXT FROM ({published.claims_sql}) WHERE {is_used}"
            erased[number] = keys - {each for (each,) in self._engine.rows(used)} if keys else keys
        return erased


def type_name_of(table: str) -> str | None:
    """Return the name of the type whose records or side table this is."""
    parsed = TableName.parse(table)
    if parsed.namespace is Namespace.RECORDS:
        return parsed.name
    content, _, name = parsed.name.partition("_")
    return name if parsed.namespace is Namespace.FORGE and content in SIDE_TABLES else None
