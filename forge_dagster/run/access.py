"""What a role may read. Tables are masked before a query sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from forge_dagster.compiler.consumers import CompiledRole
from forge_dagster.compiler.plan import Plan
from forge_dagster.engine.session import Engine
from forge_dagster.errors import InvalidError, Place, RefusedError, suggest
from forge_dagster.lineage.edges import ROWS, Column
from forge_dagster.lineage.markings import Markings, TypeSecrets
from forge_dagster.ontology.links import Via
from forge_dagster.ontology.model import Model
from forge_dagster.quoting import ident, literal
from forge_dagster.run.secrets import markings_at
from forge_dagster.run.tables import Tables
from forge_dagster.sql.rules import GENERATORS
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.tree import function_name, walk
from forge_dagster.store.ledger import Ledger
from forge_dagster.tables import REPORTS, find_name, version_table

#: By column: the condition under which a row's value is masked.
Masks = dict[str, str]


@dataclass(frozen=True)
class Access:
    plan: Plan
    role: CompiledRole
    engine: Engine
    ledger: Ledger

    @classmethod
    def of(cls, plan: Plan, name: str, engine: Engine, ledger: Ledger) -> Self:
        if (found := find_name(name, plan.consumers.roles)) is None:
            hint = suggest(name, plan.consumers.roles) or "Declare it under ontology/."
            raise InvalidError(f'There is no role "{name}".', hint=hint)
        return cls(plan, plan.consumers.roles[found], engine, ledger)

    def vet(self, statement: Statement, alone: bool = False) -> None:
        """The engine can reach the warehouse's files, so a role reads nothing but named tables, or `alone` none."""
        for table, place in statement.tables.items() if alone else ():
            raise InvalidError(f"A time cannot come from {table}.", place, "Write a constant.")
        for node in walk(statement.tree):
            if node.get("type") == "TABLE_FUNCTION" and (name := function_name(node["function"])) not in GENERATORS:
                raise InvalidError(f"A role cannot call {name}.", statement.place, "Read tables by their names.")
            if (
                node.get("type") == "SHOW_REF"
                and not node.get("query")
                and node is not statement.tree.get("from_table")
            ):
                raise InvalidError("A role can describe only a query.", statement.place, "Write DESCRIBE FROM NAME.")

    def allows(self, name: str, tables: Tables) -> bool:
        number = name.partition("@")[2] if name.startswith("objects.") else ""
        return all(self.role.versions.get(each, 0) >= int(number or 1) for each in _types_in(name, tables))

    def _require(self, name: str, tables: Tables, place: Place | None) -> None:
        if not self.allows(name, tables):
            hint = f"It lists {', '.join(self.role.spec.objects) or 'no type'} in {self.role.spec.at('objects')}."
            raise RefusedError(f"The role {self.role.spec.role} may not read {name}.", place, hint)

    def rows(self, name: str, tables: Tables, place: Place | None = None) -> str:
        """A type that is named without a version is read in the role's."""
        self._require(name, tables, place)
        if name.startswith("objects.") and "@" not in name:
            model = tables.published[name].model
            if (number := self.role.versions[model.name]) < model.number:
                name = version_table(name, number)
        if name not in tables.queries:
            raise InvalidError(f"{name} was not readable at that time.", place)
        rows, secrets = tables.queries[name](), self.secrets(tables)
        if name in REPORTS:
            return self._report(name.removeprefix("forge."), rows, tables, secrets)
        if name.startswith("statements."):
            model = next(each.model for each in tables.published.values() if name == f"statements.{each.model.name}")
            hidden = self.hidden(model, tables)
            # That a statement exists would tell who has a value.
            rows = f"FROM ({rows}) WHERE property NOT IN {literal(sorted(hidden.properties))}::TEXT[]"
            masks = dict.fromkeys([*hidden.times, *["object"] * hidden.key, *["record"] * hidden.record], "true")
            return self._masked(rows, masks | {"reason": literal(bool(hidden.properties))})
        if self._is_hidden_link(name, tables):
            rows = f"FROM ({rows}) WHERE false"
        return self._masked(rows, {column: "true" for column in self.engine.columns(rows) if secrets.of(name, column)})

    def _is_hidden_link(self, name: str, tables: Tables) -> bool:
        """A link that a masked reference holds has a row for each object that has a value there."""
        state = tables.moment.head.states.get(name)
        via = Via.from_notes(state.notes) if state else None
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

    def secrets(self, tables: Tables) -> Markings:
        head = tables.moment.head
        if (key := (self.role.spec.role, head.entry, self._decisions)) not in self.plan.hidden:
            markings = markings_at(self.engine, self.ledger, head, self.plan.lineage)
            self.plan.hidden[key] = markings.without(self.role.spec.markings)
        return self.plan.hidden[key]

    def hidden(self, model: Model, tables: Tables) -> TypeSecrets:
        """What is masked in a type: by its markings, and because it came after the role's version."""
        marked = self.secrets(tables).in_type(model)
        return replace(marked, properties=marked.properties | self._later_properties(model))

    def _later_properties(self, model: Model) -> set[str]:
        own = model.versions[min(self.role.versions.get(model.name, model.number), model.number) - 1]
        return {name for version in model.versions[own.number :] for name in version.columns} - {
            *own.columns,
            *model.keys,
        }

    def masked_in_trace(self, table: str, tables: Tables) -> set[str]:
        """A table's marked columns, and those whose values flow only into properties that the role's versions lack."""
        later: list[Column] = []
        known: list[Column] = []
        for model in (each.model for each in tables.published.values() if each.model.name in self.role.versions):
            lacking = self._later_properties(model)
            for name in model.columns:
                (later if name in lacking else known).append(Column(model.table, name))
        secrets = self.secrets(tables)

        def origins(columns: list[Column]) -> set[str]:
            edges = secrets.graph.upstream(columns)
            return {edge.source.name for edge in edges if edge.source.table == table and edge.way == "value"}

        return set(secrets.in_table(table)) | (origins(later) - origins(known) - {ROWS} if later else set())

    def opening(self, model: Model, tables: Tables) -> TypeSecrets:
        """What is masked in one object of a type. Raises if the role may not look one up."""
        self._require(model.table, tables, None)
        if (hidden := self.hidden(model, tables)).key:
            raise RefusedError(f"The role {self.role.spec.role} may not see the keys of {model.name}.")
        return hidden

    def _report(self, what: str, rows: str, tables: Tables, secrets: Markings) -> str:
        """A report has the rows of many types. Each is masked by its own, or left out."""
        named = sorted(
            t.removeprefix("raw.") for t, name in secrets.by_column if t.startswith("raw.") and name == "_file"
        )
        files = dict.fromkeys(("path", "file"), f"source IN {literal(named)}::TEXT[]")
        if what in ("runs", "deliveries"):
            return self._masked(rows, {"error": literal(bool(secrets.by_column)), **files})
        if what == "quarantine":
            marked = sorted({table.removeprefix("raw.") for table, _ in secrets.by_column if table.startswith("raw.")})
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
                    links = literal([slot.one_to_one for slot in model.slots if slot.one_to_one])
                    own = f"if(starts_with(property, 'links.'), property IN {links}::TEXT[], {own})"
                parts.append(self._masked(f"FROM ({rows}) WHERE {own}", *_report_masks(what, model, hidden)))
        return " UNION ALL ".join(f"FROM ({part})" for part in parts)


def _report_masks(what: str, model: Model, hidden: TypeSecrets) -> tuple[Masks, dict[str, str]]:
    """A row about a masked property does not name its object or record, or it would tell who has a value.

    An id is a digest of what it is about, so it could be used to test guesses.
    """
    key, record, names = literal(hidden.key), literal(hidden.record), f"{literal(sorted(hidden.properties))}::TEXT[]"
    masks = {f"{side}object": key for side in ("", "left_", "right_")}
    masks |= {f"{side}record": record for side in ("", "left_", "right_")}
    if what == "rejects":
        value = f"coalesce(property IN {literal(sorted(hidden.properties | hidden.times))}::TEXT[], false)"
        value += f" OR property IS NULL AND {literal(hidden.hides(None))}"
        telling = f"property IN {literal([name for name in hidden.properties if hidden.tells(model, name)])}::TEXT[]"
        masks |= {name: f"{masks[name]} OR coalesce(property IN {names}, false)" for name in ("object", "record")}
        return masks | {"value": value, "reason": telling, "valid_from": literal("valid_from" in hidden.times)}, {}
    if what == "conflicts":
        backwards = [slot.one_to_one for slot in model.slots if slot.one_to_one and slot.name in hidden.properties]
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


def _types_in(name: str, tables: Tables) -> list[str]:
    """The object types that a table tells of."""
    namespace, _, rest = name.partition(".")
    if not rest or namespace not in ("objects", "links", "statements", "identity"):
        return []
    rest = rest.partition("@")[0]
    if namespace != "links" and f"objects.{rest}" in tables.published:
        return [rest]
    if own := tables.published.get(f"links.{rest}"):
        return [slot.target.name for slot in own.model.key_slots if slot.target]
    via = Via.from_notes(tables.moment.head.states[name].notes) if name in tables.moment.head.states else None
    return list(via.between) if via else [rest]
