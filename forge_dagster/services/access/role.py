"""The access policy of a role that the project declares.

A role lists the object types that it may read, each with a version, and the markings that it may see. Every table is
masked before a query sees it, so no filter or join can reveal a masked value. A role decides only what it lists, and
only about things that it can name: where keys or record names are masked, trying a name would test a guess.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from forge_dagster.build.access_rules import AccessRules, RoleRights
from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import AccessDeniedError, ErrorCode, ForgeError, InvalidError, Location
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import SYSTEM_TABLES, Namespace, TableName, find_name, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.masking import TypeMask, mask_of_type
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.pipeline.masking import MaskedColumns
from forge_dagster.services.access.masking_sql import (
    mask_fields_sql,
    mask_statements_sql,
    mask_system_table_sql,
)
from forge_dagster.services.access.policy import AccessPolicy, hides_conflict
from forge_dagster.services.access.stored_markings import markings_at, markings_copied_by_actions
from forge_dagster.services.decision_kinds import CONFLICT, MATCH_KINDS, decided_table
from forge_dagster.services.readable_tables import ReadableTables, linked_types
from forge_dagster.sql import memo
from forge_dagster.sql.column_lineage.edges import ROWS, Column
from forge_dagster.sql.engine import SqlError
from forge_dagster.sql.functions import PURE_TABLE_FUNCTIONS
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.time_travel import TimeTravelCall
from forge_dagster.sql.tree import function_name, walk
from forge_dagster.store.records import Decision

#: The tables in these namespaces hold the data of object types, so a role must list those types to read them.
_TYPED_NAMESPACES = (Namespace.OBJECTS, Namespace.LINKS, Namespace.STATEMENTS, Namespace.IDENTITY)
_MAX_CACHED_MASKS = 100
#: After a build, the requests that wait for the same markings should not all work them out.
_FOLLOWING_MARKINGS = threading.Lock()


def find_role(rules: AccessRules, name: str) -> RoleRights:
    """Return the role with this name, and raise if the project declares none."""
    roles = rules.roles
    if (found := find_name(name, roles)) is None:
        hint = suggest(name, roles) or "Declare it under ontology/."
        raise InvalidError(f'There is no role "{name}".', hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"role": name})
    return roles[found]


def first_declared_role(rules: AccessRules, names: Iterable[str]) -> str:
    """Return the first of a caller's roles that the project declares. A login proxy may also send unrelated groups."""
    for name in names:
        if role := find_name(name, rules.roles):
            return role
    raise AccessDeniedError("You have no role in this project.", hint="Ask those who run it for one.")


class RolePolicy(AccessPolicy):
    """What one role may read and decide. `AccessPolicy` documents the methods."""

    def __init__(self, rules: AccessRules, role: RoleRights, tables: ReadableTables, memo_file: Path) -> None:
        self._rules = rules
        self._role = role
        self._tables = tables
        self._memo_file = memo_file
        self._masks: dict[str, TypeMask] = {}

    @property
    def role(self) -> str:
        return self._role.name

    def for_tables(self, tables: ReadableTables) -> "RolePolicy":
        return RolePolicy(self._rules, self._role, tables, self._memo_file)

    # Reading

    def can_read(self, table: str) -> bool:
        parsed = TableName.parse(table)
        needed_version = (parsed.version or 1) if parsed.is_object_type else 1
        return all(self._role.versions.get(name, 0) >= needed_version for name in self._types_in(parsed))

    def _types_in(self, table: TableName) -> list[str]:
        """Return the object types whose data a table holds. For a link, those are the types at both ends."""
        if table.namespace not in _TYPED_NAMESPACES:
            return []
        if not table.is_link and table.in_namespace(Namespace.OBJECTS) in self._tables.published:
            return [table.name]
        return self._tables.link_ends(table.in_namespace(Namespace.LINKS)) or [table.name]

    def can_read_type(self, model: TypeModel) -> bool:
        types = linked_types(model) if model.is_link else [model.name]
        return all(name in self._role.versions for name in types)

    def readable_version(self, model: TypeModel) -> int:
        return min(self._role.versions.get(model.name, model.number), model.number)

    def _require_read(self, table: str, location: Location | None = None) -> None:
        if not self.can_read(table):
            hint = f"It lists {', '.join(self._role.objects) or 'no type'} in {self._role.locations['objects']}."
            raise self.refusal(f"read {table}", location, hint)

    def table_sql(self, table: str, location: Location | None = None) -> str:
        self._require_read(table, location)
        table = self._in_own_version(table)
        if table not in self._tables.queries:
            raise InvalidError(f"{table} was not readable at that time.", location, code=ErrorCode.NOT_FOUND)
        engine = self._tables.engine
        rows = self._tables.queries[table]()
        parsed = TableName.parse(table)

        if table in SYSTEM_TABLES:
            readable = [
                (published.model, self.mask_of(name))
                for name, published in self._tables.published.items()
                if self.can_read(name)
            ]
            return mask_system_table_sql(engine, parsed.name, rows, self.masked_columns, readable)
        if parsed.namespace is Namespace.STATEMENTS:
            return mask_statements_sql(engine, rows, self.mask_of(self._tables.table_of_type(parsed.name)))
        if (state := self._tables.time.head.states.get(table)) and state.view:
            # An error in a view may quote a masked value beneath it. Here that is redacted, unlike in the role's query.
            rows = f"FROM {engine.materialize(rows)}"
        if self._is_held_by_masked_reference(table):
            rows = f"FROM ({rows}) WHERE false"
        columns = self._tables.columns_of_type(table) or engine.columns(rows)
        masked = [
            f"{mask_fields_sql(ident(column), type_, fields)} AS {ident(column)}"
            for column, type_ in columns.items()
            if (fields := self.masked_columns.masked_fields(table, column))
        ]
        return f"SELECT * REPLACE ({', '.join(masked)}) FROM ({rows})" if masked else rows

    def _in_own_version(self, table: str) -> str:
        """Return `objects.Type@N` for `objects.Type` if the role lists an earlier version N, and else the table."""
        parsed = TableName.parse(table)
        if not parsed.is_object_type or parsed.version is not None:
            return table
        model = self._tables.published[table].model
        number = self.readable_version(model)
        return version_table(table, number) if number < model.number else table

    def _is_held_by_masked_reference(self, table: str) -> bool:
        """Return whether a table is the link of a masked reference. Its rows would show which objects have a value."""
        state = self._tables.time.head.states.get(table)
        link = ReferenceLink.from_notes(state.notes) if state else None
        if link is None or link.table not in self._tables.published:
            return False
        references = set(link.columns) - set(self._tables.published[link.table].model.keys)
        return not self.mask_of(link.table).properties.isdisjoint(references)

    def validate_query(self, statement: Statement) -> None:
        # The engine can reach the warehouse's files, so a role may read nothing but named tables.
        for node in walk(statement.tree):
            if node.get("type") == "TABLE_FUNCTION":
                name = function_name(node["function"])
                if name not in PURE_TABLE_FUNCTIONS:
                    raise _forbidden_sql(
                        f"A role cannot call {name}.", statement.location, "Read tables by their names."
                    )
            describes_a_name = node.get("type") == "SHOW_REF" and not node.get("query")
            # As the whole statement, such as SHOW TABLES, it is fine: FORGE answers that itself.
            if describes_a_name and node is not statement.tree.get("from_table"):
                hint = "Write DESCRIBE FROM NAME."
                raise _forbidden_sql("A role can describe only a query.", statement.location, hint)

    def validate_time_arguments(self, call: TimeTravelCall) -> None:
        query = f"SELECT struct_pack({call.arguments}\n)"
        statement = Statement.parse_query(self._tables.engine, query, call.location)
        if statement.tables:
            table, location = next(iter(statement.tables.items()))
            raise _forbidden_sql(f"A time cannot come from {table}.", location, "Write a constant.")
        self.validate_query(statement)

    def require_lookup(self, table: str) -> None:
        self._require_read(table)
        if self.mask_of(table).key:
            raise self.refusal(f"see the keys of {TableName.parse(table).name}")

    # Masks

    @cached_property
    def masked_columns(self) -> Markings:
        # Following the markings is slow, so the result is kept with the rules, which a server reuses.
        tables, cache = self._tables, self._rules.masks_by_role
        known_so_far = self.role, tables.time.head.entry, tables.ledger.last_decision_id()
        if (masks := cache.get(known_so_far)) is not None:
            return masks
        # Few decisions make a difference.
        key = self.role, tables.time.head.entry, markings_copied_by_actions(tables.ledger)
        with _FOLLOWING_MARKINGS:
            if (masks := cache.get(key)) is None:
                with memo.saved_in(self._memo_file):
                    markings = markings_at(tables.engine, tables.ledger, tables.time.head, self._rules)
                masks = markings.without(self._role.markings)
            if len(cache) >= _MAX_CACHED_MASKS:
                cache.clear()
            cache[key] = cache[known_so_far] = masks
            return masks

    def mask_of(self, table: str) -> TypeMask:
        if table not in self._masks:
            model = self._tables.published[table].model
            marked = mask_of_type(self.masked_columns, model)
            self._masks[table] = replace(marked, properties=marked.properties | self._newer_properties(model))
        return self._masks[table]

    def _newer_properties(self, model: TypeModel) -> set[str]:
        """Return the properties that were added after the role's version of a type. They are masked too."""
        number = self.readable_version(model)
        newer = {name for version in model.versions[number:] for name in version.columns}
        return newer - set(model.versions[number - 1].columns) - set(model.keys)

    def masked_in_trace(self, table: str) -> set[str]:
        # Besides the marked columns, these are the ones that feed only properties that the role's versions lack.
        newer: list[Column] = []
        known: list[Column] = []
        for published in self._tables.published.values():
            model = published.model
            if model.name in self._role.versions:
                names = self._newer_properties(model)
                newer += [Column(model.table, name) for name in model.columns if name in names]
                known += [Column(model.table, name) for name in model.columns if name not in names]

        masked = set(self.masked_columns.in_table(table))
        if newer:
            masked |= self._columns_feeding(newer, table) - self._columns_feeding(known, table) - {ROWS}
        return masked

    def _columns_feeding(self, properties: list[Column], table: str) -> set[str]:
        """Return the columns of a table whose values flow into any of the properties."""
        edges = self.masked_columns.graph.upstream(properties)
        return {edge.source.name for edge in edges if edge.source.table == table and edge.way == "value"}

    def masked_in_reports(self, project_default: MaskedColumns) -> MaskedColumns:
        return self.masked_columns

    @contextmanager
    def redacting_errors(self) -> Iterator[None]:
        try:
            yield
        except SqlError as error:
            if error.from_storage:
                raise
            # DuckDB quotes the value that it fails on.
            message = "These data cannot be read. Someone without a role can see why."
            raise ForgeError(message, code=ErrorCode.SQL_FAILED) from None

    # Deciding

    def _is_readable_type(self, table: str) -> bool:
        return table in self._tables.published and self.can_read(table)

    def _can_name_objects(self, table: str) -> bool:
        return self._is_readable_type(table) and not self.mask_of(table).key

    def can_see_decision(self, decision: Decision) -> bool:
        return self._is_readable_type(decided_table(decision))

    def can_decide_matches(self, table: str) -> bool:
        return "matches" in self._role.decides and self._can_name_objects(table) and not self.mask_of(table).record

    def can_resolve_conflict(self, table: str, reference: str) -> bool:
        if "conflicts" not in self._role.decides or not self._is_readable_type(table):
            return False
        return not hides_conflict(self.mask_of(table), reference)

    def can_run_action(self, table: str, action: str) -> bool:
        return action in self._role.actions and self._can_name_objects(table)

    def can_erase(self, table: str) -> bool:
        return "erasures" in self._role.decides and self._can_name_objects(table)

    def can_undo(self, decision: Decision | None) -> bool:
        # A role may undo what it could have decided itself. It does not learn whether any other decision exists.
        if decision is None:
            return False
        table = decided_table(decision)
        if decision.kind in MATCH_KINDS:
            return self.can_decide_matches(table)
        if decision.kind == CONFLICT:
            return self.can_resolve_conflict(table, decision.about["reference"])
        return decision.kind == ACTION and self.can_run_action(table, decision.about["action"])

    def require_conflict_right(self) -> None:
        if "conflicts" not in self._role.decides:
            raise self.refusal("resolve conflicts", self._role.locations["decides"])

    def require_action_right(self, action: str) -> None:
        if action not in self._role.actions:
            raise self.refusal(f"run {action}", self._role.locations["actions"])

    def require_unrestricted(self, activity: str) -> None:
        raise self.refusal(activity, hint="No role may. Ask those who run the project.")


def _forbidden_sql(message: str, location: Location | None, hint: str) -> InvalidError:
    return InvalidError(message, location, hint, code=ErrorCode.ACCESS_DENIED)
