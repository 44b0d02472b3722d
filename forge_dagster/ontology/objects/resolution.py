"""From claims to the objects of an instant: one value for each property, then what is derived and required."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.intervals import valid_at_sql
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.claims import precedence_terms
from forge_dagster.ontology.records.reconciliation import FAULT_COLUMNS
from forge_dagster.sql.engine import Engine

OBJECT_COLUMN, INSTANT_COLUMN = f"{INTERNAL_PREFIX}object", f"{INTERNAL_PREFIX}instant"
WITHHELD_COLUMNS = {**FAULT_COLUMNS, "object": "VARCHAR", "broken": "VARCHAR"}


def winner_column(name: str) -> str:
    """The column for the record whose value a resolved object has."""
    return ident(f"{INTERNAL_PREFIX}by_{name}")


def instant_sql(microseconds: int) -> str:
    return f"make_timestamptz({literal(microseconds)}::BIGINT)"


def claims_at_sql(claims: str, instant: str) -> str:
    return f"SELECT *, {instant} AS instant FROM ({claims}) WHERE {valid_at_sql(instant)}"


@dataclass(frozen=True)
class ObjectResolver:
    """`held` is a query for the references that conflicts hold back. `rows` are claims with an `instant`.

    `edited` holds a query for the edits of each property that has some. They beat every claim.
    """

    model: TypeModel
    held: str | None
    edit_queries: Mapping[str, str] = field(default_factory=dict)

    def resolve_sql(self, rows: str) -> str:
        """A row for each object and instant, withheld or not."""
        return self._finished(self._grouped(self._unhindered(rows)))

    def resolve_in_bulk_sql(self, engine: Engine, rows: str) -> str:
        """The same for one instant. Where each mapping has one row of an object, a join is several times faster."""
        repeated = f"SELECT hash(object, mapping) AS h FROM ({rows}) GROUP BY h HAVING count(*) > 1"
        crowded = engine.materialize(
            f"SELECT object FROM ({rows}) SEMI JOIN {engine.materialize(repeated)} ON h = hash(object, mapping)"
        )
        rows = self._unhindered(rows)
        if not self.model.mappings:
            return self._finished(self._grouped(rows))
        if not engine.exists(f"FROM {crowded}"):
            return self._finished(self._joined(rows))
        plain, others = (f"FROM ({rows}) {how} JOIN {crowded} USING (object)" for how in ("ANTI", "SEMI"))
        return self._finished(f"FROM ({self._joined(plain)}) UNION ALL FROM ({self._grouped(others)})")

    def not_withheld_sql(self, resolved: str) -> str:
        return f"FROM ({resolved}) WHERE NOT ({self.is_withheld_sql})"

    def objects_sql(self, resolved: str) -> str:
        return f"SELECT {idents(self.model.columns)} FROM ({self.not_withheld_sql(resolved)})"

    @property
    def is_withheld_sql(self) -> str:
        return " OR ".join(f"({each.violation}) IS TRUE" for each in self.model.constraints) or "false"

    @property
    def violations_sql(self) -> str:
        """A list of what a resolved object breaks."""
        breaches = ", ".join(
            f"if({each.violation}, {{broken: {literal(each.check)}, property: {literal(each.property)}::TEXT, "
            f"value: {each.value}::TEXT, reason: {each.reason}}}, NULL)"
            for each in self.model.constraints
        )
        return f"list_filter([{breaches}], lambda breach: breach IS NOT NULL)"

    def withheld_sql(self, resolved: str, rows: str) -> str:
        """Each breach, once for each record of its object."""
        failing = f"SELECT {OBJECT_COLUMN}, unnest({self.violations_sql}) AS breach FROM ({resolved}) WHERE {self.is_withheld_sql}"
        records = f"SELECT object, mapping, record, valid_from FROM ({rows})"
        both = f"SELECT DISTINCT mapping, record, valid_from, object::TEXT AS object, breach.* FROM ({records})"
        return f"SELECT {idents(WITHHELD_COLUMNS)} FROM ({both} JOIN ({failing}) ON object = {OBJECT_COLUMN})"

    def _unhindered(self, rows: str) -> str:
        for prop in self.model.references if self.held else ():
            rows = (
                f"SELECT r.* REPLACE (if(h.record IS NULL, r.{prop.value_column}, NULL) AS {prop.value_column}) FROM ({rows}) r "
                f"LEFT JOIN (FROM ({self.held}) WHERE property = {literal(prop.name)}) h "
                f"ON h.record = r.record AND h.object = r.object::TEXT AND h.value = r.{prop.value_column}::TEXT "
                "AND h.since <= r.instant AND r.instant < h.until"
            )
        return rows

    def _grouped(self, rows: str) -> str:
        picks = [f"object AS {OBJECT_COLUMN}", f"instant AS {INSTANT_COLUMN}"]
        for prop in self.model.stored_properties:
            order = f"({', '.join(self._precedence(prop))}, record, {prop.value_column})"
            value = f"arg_min({prop.value_column}, {order})"
            if prop.type == "DOUBLE":
                # arg_min passes its value through a sort key, which loses the sign of -0.0.
                value = f"arg_min({prop.value_column}::TEXT, {order})::DOUBLE"
            if prop.name in self.model.keys:
                value = f"min({prop.value_column})" if self.model.is_link else "object"
            record = f"arg_min(if({self.model.has_value_sql(prop)}, record, NULL), {order})"
            picks += [f"{value} AS {ident(prop.name)}", f"{record} AS {winner_column(prop.name)}"]
        return f"SELECT {', '.join(picks)} FROM ({rows}) GROUP BY object, instant"

    def _joined(self, rows: str) -> str:
        """Records are named after their mappings, so among these the order of records is known beforehand."""
        names = sorted(self.model.mappings, key=lambda name: f"{name}:")
        aliases = {name: f"m{number}." for number, name in enumerate(names)}
        tables = [f"(FROM ({rows}) WHERE mapping = {literal(name)}) {aliases[name][:-1]}" for name in names]
        picks = [f"object AS {OBJECT_COLUMN}", f"coalesce({', '.join(f'{of}instant' for of in aliases.values())})"]
        picks[1] += f" AS {INSTANT_COLUMN}"
        for prop in self.model.stored_properties:
            feeding = [of for name, of in aliases.items() if name in prop.fed_by or prop.name in self.model.keys]
            cases = [(self._wins(prop, of, feeding[place + 1 :]), of) for place, of in enumerate(feeding)]
            value, record = (
                "CASE " + " ".join(f"WHEN {wins} THEN {of}{column}" for wins, of in cases) + " END" if cases else "NULL"
                for column in (prop.value_column, "record")
            )
            if prop.name in self.model.keys:
                value = (
                    f"coalesce({', '.join(of + prop.value_column for of in feeding)})"
                    if self.model.is_link
                    else "object"
                )
            picks += [
                f"({value})::{prop.type} AS {ident(prop.name)}",
                f"({record})::TEXT AS {winner_column(prop.name)}",
            ]
        joins = reduce(lambda left, right: f"{left} FULL JOIN {right} USING (object)", tables)
        return f"SELECT {', '.join(picks)} FROM {joins}"

    def _wins(self, prop: PropertyDef, of: str, later: list[str]) -> str:
        """Whether this row states a value that none of the later ones beats."""
        conditions = [self.model.has_value_sql(prop, of)]
        for other in later:
            *firsts, (own, its) = zip(self._precedence(prop, of), self._precedence(prop, other), strict=True)
            beats = f"{own} <= {its}"
            for own, its in reversed(firsts):
                beats = f"({own} < {its} OR {own} = {its} AND {beats})"
            conditions.append(f"(({self.model.has_value_sql(prop, other)}) IS NOT TRUE OR {beats})")
        return " AND ".join(conditions)

    def _precedence(self, prop: PropertyDef, of: str = "") -> list[str]:
        """A key that has become an alias loses to the object's own."""
        is_alias = (
            [f"({of}{prop.value_column} <> {of}object)"] if self.model.merges and prop.name in self.model.keys else []
        )
        return [*is_alias, *precedence_terms(prop, of)]

    def _finished(self, resolved: str) -> str:
        for name, edits in self.edit_queries.items():
            value = "e.value"
            if self.held and self.model.get_property(name).one_to_one:
                held = f"h.record = e.record AND h.since <= {INSTANT_COLUMN} AND {INSTANT_COLUMN} < h.until"
                value = f"if(EXISTS (FROM ({self.held}) h WHERE {held}), NULL, e.value)"
            resolved = (
                f"SELECT r.* REPLACE (if(e.record IS NULL, r.{ident(name)}, {value}) AS {ident(name)}, "
                f"coalesce(e.record, {winner_column(name)}) AS {winner_column(name)}) FROM ({resolved}) r LEFT JOIN ({edits}) e "
                f"ON e.object = {OBJECT_COLUMN}::TEXT AND e.since <= {INSTANT_COLUMN} AND {INSTANT_COLUMN} < e.until"
            )
        return self.with_derived_sql(resolved)

    def with_derived_sql(self, resolved: str) -> str:
        for alias, sql in self.model.derivation:
            resolved = f"SELECT *, {sql} AS {ident(alias)} FROM ({resolved})"
        return resolved
