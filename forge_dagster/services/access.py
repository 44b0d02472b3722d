"""What a role may read. Tables are masked before a query sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.errors import AccessDeniedError, InvalidError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import SYSTEM_TABLES, find_name, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.compiler.consumers import CompiledRole
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.masking import TypeMask, mask_of_type
from forge_dagster.ontology.model import TypeModel
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.services.stored_markings import markings_at
from forge_dagster.sql.column_lineage.edges import ROWS, Column
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.functions import PURE_TABLE_FUNCTIONS
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.tree import function_name, walk
from forge_dagster.store.ledger.ledger import Ledger

#: By column: the condition under which a row's value is masked.
Masks = dict[str, str]


@dataclass(frozen=True)
class AccessPolicy:
    compiled: CompiledProject
    role: CompiledRole
    engine: Engine
    ledger: Ledger

    @classmethod
    def of(cls, compiled: CompiledProject, name: str, engine: Engine, ledger: Ledger) -> Self:
        if (found := find_name(name, compiled.consumers.roles)) is None:
            hint = suggest(name, compiled.consumers.roles) or "Declare it under ontology/."
            raise InvalidError(f'There is no role "{name}".', hint=hint)
        return cls(compiled, compiled.consumers.roles[found], engine, ledger)

    def vet(self, statement: Statement, alone: bool = False) -> None:
        """The engine can reach the warehouse's files, so a role reads nothing but named tables, or `alone` none."""
        for table, location in statement.tables.items() if alone else ():
            raise InvalidError(f"A time cannot come from {table}.", location, "Write a constant.")
        for node in walk(statement.tree):
            if (
                node.get("type") == "TABLE_FUNCTION"
                and (name := function_name(node["function"])) not in PURE_TABLE_FUNCTIONS
            ):
                raise InvalidError(f"A role cannot call {name}.", statement.location, "Read tables by their names.")
            if (
                node.get("type") == "SHOW_REF"
                and not node.get("query")
                and node is not statement.tree.get("from_table")
            ):
                raise InvalidError("A role can describe only a query.", statement.location, "Write DESCRIBE FROM NAME.")

    def allows(self, name: str, tables: ReadableTables) -> bool:
        number = name.partition("@")[2] if name.startswith("objects.") else ""
        return all(self.role.versions.get(each, 0) >= int(number or 1) for each in _types_in(name, tables))

    def _require(self, name: str, tables: ReadableTables, location: Location | None) -> None:
        if not self.allows(name, tables):
            hint = f"It lists {', '.join(self.role.spec.objects) or 'no type'} in {self.role.spec.at('objects')}."
            raise AccessDeniedError(f"The role {self.role.spec.role} may not read {name}.", location, hint)

    def rows(self, name: str, tables: ReadableTables, location: Location | None = None) -> str:
        """A type that is named without a version is read in the role's."""
        self._require(name, tables, location)
        if name.startswith("objects.") and "@" not in name:
            model = tables.published[name].model
            if (number := self.role.versions[model.name]) < model.number:
                name = version_table(name, number)
        if name not in tables.queries:
            raise InvalidError(f"{name} was not readable at that time.", location)
        rows, masked_columns = tables.queries[name](), self.masked_columns(tables)
        if name in SYSTEM_TABLES:
            return self._report(name.removeprefix("forge."), rows, tables, masked_columns)
        if name.startswith("statements."):
            model = next(each.model for each in tables.published.values() if name == f"statements.{each.model.name}")
            hidden = self.hidden(model, tables)
            # That a statement exists would tell who has a value.
            rows = f"FROM ({rows}) WHERE property NOT IN {literal(sorted(hidden.properties))}::TEXT[]"
            masks = dict.fromkeys([*hidden.times, *["object"] * hidden.key, *["record"] * hidden.record], "true")
            return self._masked(rows, masks | {"reason": literal(bool(hidden.properties))})
        if self._is_hidden_link(name, tables):
            rows = f"FROM ({rows}) WHERE false"
        return self._masked(
            rows, {column: "true" for column in self.engine.columns(rows) if masked_columns.of_column(name, column)}
        )

    def _is_hidden_link(self, name: str, tables: ReadableTables) -> bool:
        """A link that a masked reference holds has a row for each object that has a value there."""
        state = tables.moment.head.states.get(name)
        via = ReferenceLink.from_notes(state.notes) if state else None
        if via is None or via.table not in tables.published:
            return False
        model = tables.published[via.table].model
        return not self.hidden(model, tables).properties.isdisjoint(set(via.columns) - set(model.keys))

    def _masked(self, rows: str, masks: Masks, values: Mapping[str, str] | None = None) -> str:
        """`values` holds SQL for the columns that are masked in part."""
        picks = {
            name: f"CAST(CASE WHEN {masks[name]} THEN NULL ELSE {ident(name)} END AS {type_})"
            if name in masks
            else (values or {}).get(name, ident(name))
            for name, type_ in self.engine.describe(rows)
        }
        return f"SELECT {', '.join(f'{pick} AS {ident(name)}' for name, pick in picks.items())} FROM ({rows})"

    @cached_property
    def _decisions(self) -> int:
        return len(self.ledger.decisions())

    def masked_columns(self, tables: ReadableTables) -> Markings:
        head = tables.moment.head
        if (key := (self.role.spec.role, head.entry, self._decisions)) not in self.compiled.masks_by_role:
            markings = markings_at(self.engine, self.ledger, head, self.compiled.lineage)
            self.compiled.masks_by_role[key] = markings.without(self.role.spec.markings)
        return self.compiled.masks_by_role[key]

    def hidden(self, model: TypeModel, tables: ReadableTables) -> TypeMask:
        """What is masked in a type: by its markings, and because it came after the role's version."""
        marked = mask_of_type(self.masked_columns(tables), model)
        return replace(marked, properties=marked.properties | self._later_properties(model))

    def _later_properties(self, model: TypeModel) -> set[str]:
        own = model.versions[min(self.role.versions.get(model.name, model.number), model.number) - 1]
        return {name for version in model.versions[own.number :] for name in version.columns} - {
            *own.columns,
            *model.keys,
        }

    def masked_in_trace(self, table: str, tables: ReadableTables) -> set[str]:
        """A table's marked columns, and those whose values flow only into properties that the role's versions lack."""
        later: list[Column] = []
        known: list[Column] = []
        for model in (each.model for each in tables.published.values() if each.model.name in self.role.versions):
            lacking = self._later_properties(model)
            for name in model.columns:
                (later if name in lacking else known).append(Column(model.table, name))
        masked_columns = self.masked_columns(tables)

        def origins(columns: list[Column]) -> set[str]:
            edges = masked_columns.graph.upstream(columns)
            return {edge.source.name for edge in edges if edge.source.table == table and edge.way == "value"}

        return set(masked_columns.in_table(table)) | (origins(later) - origins(known) - {ROWS} if later else set())

    def opening(self, model: TypeModel, tables: ReadableTables) -> TypeMask:
        """What is masked in one object of a type. Raises if the role may not look one up."""
        self._require(model.table, tables, None)
        if (hidden := self.hidden(model, tables)).key:
            raise AccessDeniedError(f"The role {self.role.spec.role} may not see the keys of {model.name}.")
        return hidden

    def _report(self, what: str, rows: str, tables: ReadableTables, masked_columns: Markings) -> str:
        """A report has the rows of many types. Each is masked by its own, or left out."""
        named = sorted(
            t.removeprefix("raw.") for t, name in masked_columns.by_column if t.startswith("raw.") and name == "_file"
        )
        files = dict.fromkeys(("path", "file"), f"source IN {literal(named)}::TEXT[]")
        if what in ("runs", "deliveries"):
            return self._masked(rows, {"error": literal(bool(masked_columns.by_column)), **files})
        if what == "quarantine":
            marked = sorted(
                {table.removeprefix("raw.") for table, _ in masked_columns.by_column if table.startswith("raw.")}
            )
            return self._masked(
                rows, files | dict.fromkeys(("value", "reason", "row"), f"source IN {literal(marked)}::TEXT[]")
            )
        parts = [f"FROM ({rows}) WHERE false"]
        for table, published in tables.published.items():
            model = published.model
            if self.allows(table, tables):
                hidden = self.hidden(model, tables)
                own = (
                    f"dataset = {literal(table)}"
                    if what in ("decisions", "outbox")
                    else f"type = {literal(model.name)}"
                )
                if what == "conflicts":
                    # One to one is also listed under the target, with the rivals as candidates.
                    links = literal([prop.one_to_one for prop in model.slots if prop.one_to_one])
                    own = f"if(starts_with(property, 'links.'), property IN {links}::TEXT[], {own})"
                parts.append(self._masked(f"FROM ({rows}) WHERE {own}", *_report_masks(what, model, hidden)))
        return " UNION ALL ".join(f"FROM ({part})" for part in parts)


def _report_masks(what: str, model: TypeModel, hidden: TypeMask) -> tuple[Masks, dict[str, str]]:
    """A row about a masked property does not name its object or record, or it would tell who has a value.

    An id is a digest of what it is about, so it could be used to test guesses.
    """
    key, record, names = literal(hidden.key), literal(hidden.record), f"{literal(sorted(hidden.properties))}::TEXT[]"
    masks = {f"{side}object": key for side in ("", "left_", "right_")}
    masks |= {f"{side}record": record for side in ("", "left_", "right_")}
    if what == "rejects":
        value = f"coalesce(property IN {literal(sorted(hidden.properties | hidden.times))}::TEXT[], false)"
        value += f" OR property IS NULL AND {literal(hidden.hides(None))}"
        telling = f"property IN {literal([name for name in hidden.properties if hidden.hides_reject_reason(model, name)])}::TEXT[]"
        masks |= {name: f"{masks[name]} OR coalesce(property IN {names}, false)" for name in ("object", "record")}
        return masks | {"value": value, "reason": telling, "valid_from": literal("valid_from" in hidden.times)}, {}
    if what == "conflicts":
        backwards = [prop.one_to_one for prop in model.slots if prop.one_to_one and prop.name in hidden.properties]
        is_backwards = "starts_with(property, 'links.')"
        secret = f"(property IN {names} OR property IN {literal(backwards)}::TEXT[] OR {key} AND {is_backwards})"
        value, holder = f"if({secret}, NULL, c.value)", f"if({secret} OR {record}, NULL, c.record)"
        candidate = f"struct_update(c, value := {value}, record := {holder})"
        masks |= {"id": f"{secret} OR {key}", "object": f"{secret} OR {key}"}
        return masks | dict.fromkeys(hidden.times, "true"), {"candidates": f"[{candidate} FOR c IN candidates]"}
    if what in ("reviews", "merges"):
        parts = ", ".join(
            f"{ident(p)} := if(e.property IN {names}, NULL, e.{ident(p)})"
            for p in ("left_value", "right_value", "level", "weight")
        )
        return masks | {"id": key}, {"evidence": f"[struct_update(e, {parts}) FOR e IN evidence]"}
    anything = literal(bool(hidden.properties) or hidden.record)
    return dict.fromkeys(("about", "reason", "undo_reason"), anything), {}


def _types_in(name: str, tables: ReadableTables) -> list[str]:
    """The object types that a table tells of."""
    namespace, _, rest = name.partition(".")
    if not rest or namespace not in ("objects", "links", "statements", "identity"):
        return []
    rest = rest.partition("@")[0]
    if namespace != "links" and f"objects.{rest}" in tables.published:
        return [rest]
    if own := tables.published.get(f"links.{rest}"):
        return [prop.target.name for prop in own.model.key_properties if prop.target]
    via = ReferenceLink.from_notes(tables.moment.head.states[name].notes) if name in tables.moment.head.states else None
    return list(via.between) if via else [rest]
