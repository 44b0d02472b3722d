"""What a role may read. Tables are masked before a query sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from forge_dagster.compiler.consumers import CompiledRole
from forge_dagster.compiler.plan import Plan
from forge_dagster.engine.session import Engine
from forge_dagster.errors import InvalidError, Place, RefusedError, suggest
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
            hidden = secrets.in_type(model)
            masks = {"value": f"property IN {literal(sorted(hidden.properties))}::TEXT[]"}
            masks |= dict.fromkeys([*hidden.times, *["object"] * hidden.key, *["record"] * hidden.record], "true")
            return self._masked(rows, masks | {"reason": literal(bool(hidden.properties))})
        return self._masked(rows, {column: "true" for column in self.engine.columns(rows) if secrets.of(name, column)})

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

    def opening(self, model: Model, tables: Tables) -> TypeSecrets:
        """What is masked in one object of a type. So is what came after the role's version.

        Raises if the role may not look one up.
        """
        self._require(model.table, tables, None)
        if (hidden := self.secrets(tables).in_type(model)).key:
            raise RefusedError(f"The role {self.role.spec.role} may not see the keys of {model.name}.")
        own = model.versions[min(self.role.versions[model.name], model.number) - 1]
        newer = {name for version in model.versions[own.number :] for name in version.columns} - {
            *own.columns,
            *model.keys,
        }
        return replace(hidden, properties=hidden.properties | newer)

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
                hidden = secrets.in_type(model)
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
    """An id is a digest of what it is about, so it could be used to test guesses."""
    key, record, names = literal(hidden.key), literal(hidden.record), f"{literal(sorted(hidden.properties))}::TEXT[]"
    masks = {f"{side}object": key for side in ("", "left_", "right_")}
    masks |= {f"{side}record": record for side in ("", "left_", "right_")}
    if what == "rejects":
        value = f"coalesce(property IN {literal(sorted(hidden.properties | hidden.times))}::TEXT[], false)"
        value += f" OR property IS NULL AND {literal(hidden.hides(None))}"
        telling = f"property IN {literal([name for name in hidden.properties if hidden.tells(model, name)])}::TEXT[]"
        return masks | {"value": value, "reason": telling, "valid_from": literal("valid_from" in hidden.times)}, {}
    if what == "conflicts":
        backwards = [slot.one_to_one for slot in model.slots if slot.one_to_one and slot.name in hidden.properties]
        is_backwards = "starts_with(property, 'links.')"
        secret = f"(property IN {names} OR property IN {literal(backwards)}::TEXT[] OR {key} AND {is_backwards})"
        candidate = f"struct_update(c, value := if({secret}, NULL, c.value), record := if({record}, NULL, c.record))"
        masks |= {"id": f"{secret} OR {key}", "object": f"if({is_backwards}, {secret}, {key})"}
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
