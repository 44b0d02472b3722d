"""Resolves the claims that are valid at an instant into objects, which are also known as golden records.

1. References that a conflict holds back are set to NULL.
2. For each object and property, the best claim that has a value wins. In outline:

       SELECT object, arg_min(v_name, (<precedence>, record, v_name)) AS name, ... FROM claims GROUP BY object

   A property with `many` takes the values of all claims.
3. Objects that an action has removed are left out. Edits replace the winners, or add and remove single values of a set.
4. Derived properties are computed.
5. An object that violates a constraint is withheld.

A *resolved* row is the result of step 4. Besides the properties it has `OBJECT_COLUMN`, `INSTANT_COLUMN`, and a
`winner_column` for each stored property.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.creations import is_created_sql
from forge_dagster.ontology.intervals import valid_at_sql
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.claims import precedence_terms
from forge_dagster.ontology.records.reconciliation import FAULT_COLUMNS
from forge_dagster.ontology.values.sets import ELEMENT, as_set_sql, filter_sql, transform_sql
from forge_dagster.sql.engine import Engine

OBJECT_COLUMN = f"{INTERNAL_PREFIX}object"
INSTANT_COLUMN = f"{INTERNAL_PREFIX}instant"
#: The columns of the table that says why objects are withheld. `broken` is the name of the constraint's check.
WITHHELD_COLUMNS = {**FAULT_COLUMNS, "object": TEXT, "broken": TEXT}


def winner_column(name: str) -> str:
    """Return the quoted name of the column that says from which record a resolved row has a property's value.

    For a set it lists the *origins*: a struct of `value` and `record` for each record that gives each value.
    """
    return ident(f"{INTERNAL_PREFIX}by_{name}")


def value_origins_sql(prop: PropertyDef) -> str:
    """Return SQL over a resolved row for the origins of a set, in order, with each `value` as text.

    The values of a derived set have no `record`.
    """
    origins = _origins_sql(ident(prop.name), "NULL::TEXT") if prop.derived else as_set_sql(winner_column(prop.name))
    text = prop.element.as_text_sql(f"{ELEMENT}.value")
    return transform_sql(origins, f"{{value: {text}, record: {ELEMENT}.record}}")


def _origins_sql(values: str, record: str) -> str:
    return transform_sql(values, f"{{value: {ELEMENT}, record: {record}}}")


def with_derived_sql(model: TypeModel, rows: str) -> str:
    """Return rows that have the stored properties, with the derived ones added."""
    for name, sql in model.derivation:
        rows = f"SELECT *, {sql} AS {ident(name)} FROM ({rows})"
    return rows


def instant_sql(microseconds: int) -> str:
    """Return SQL for an instant that is given in microseconds since 1970."""
    return f"make_timestamptz({literal(microseconds)}::BIGINT)"


def claims_at_sql(claims: str, instant: str) -> str:
    """Return the query for the claims that are valid at an instant, with that as their column `instant`."""
    return f"SELECT *, {instant} AS instant FROM ({claims}) WHERE {valid_at_sql(instant)}"


@dataclass(frozen=True)
class ObjectResolver:
    """Generates the queries from claims to objects. `claims` always have an `instant`, as from `claims_at_sql`."""

    model: TypeModel
    #: The query for the references that conflicts hold back, if there are any.
    held: str | None
    #: From `TypeDecisions.edit_queries`.
    edit_queries: Mapping[str, str] = field(default_factory=dict)
    #: From `TypeDecisions.removals_sql`.
    removals: str | None = None

    def resolve_sql(self, claims: str) -> str:
        """Return the query for one resolved row per object and instant, whether it is withheld or not."""
        return self._finish_sql(self._pick_by_grouping_sql(self._without_held_sql(claims)))

    def resolve_in_bulk_sql(self, engine: Engine, claims: str) -> str:
        """Return the same as `resolve_sql` for many claims of one instant, but faster.

        Most objects have at most one claim from each mapping. For those, a join is several times faster than grouping.
        """
        pair = "hash(object, mapping)"
        repeated = engine.materialize(f"SELECT {pair} AS h FROM ({claims}) GROUP BY h HAVING count(*) > 1")
        # An action has no place in the join, which has one table for each mapping.
        to_group = engine.materialize(
            f"SELECT object FROM ({claims}) WHERE {pair} IN (FROM {repeated}) OR {is_created_sql()}"
        )
        claims = self._without_held_sql(claims)
        if not self.model.mappings:
            return self._finish_sql(self._pick_by_grouping_sql(claims))
        if not engine.exists(f"FROM {to_group}"):
            return self._finish_sql(self._pick_by_joining_sql(claims))
        joined = self._pick_by_joining_sql(f"FROM ({claims}) ANTI JOIN {to_group} USING (object)")
        grouped = self._pick_by_grouping_sql(f"FROM ({claims}) SEMI JOIN {to_group} USING (object)")
        return self._finish_sql(f"FROM ({joined}) UNION ALL FROM ({grouped})")

    def without_unused_winners_sql(self, resolved: str) -> str:
        """Return resolved rows with only the `winner_column` of the keys, as no constraint reads another one."""
        unused = [winner_column(prop.name) for prop in self.model.stored_properties if prop.name not in self.model.keys]
        return f"SELECT * EXCLUDE ({', '.join(unused)}) FROM ({resolved})" if unused else resolved

    def not_withheld_sql(self, resolved: str) -> str:
        """Return the resolved rows that meet every constraint."""
        return f"FROM ({resolved}) WHERE NOT ({self.is_withheld_sql})"

    def objects_sql(self, resolved: str) -> str:
        """Return the resolved rows that meet every constraint, with the type's columns alone."""
        return f"SELECT {idents(self.model.columns)} FROM ({self.not_withheld_sql(resolved)})"

    @property
    def is_withheld_sql(self) -> str:
        """The condition that a resolved row violates a constraint."""
        return " OR ".join(f"({constraint.violation}) IS TRUE" for constraint in self.model.constraints) or "false"

    @property
    def violations_sql(self) -> str:
        """SQL for the list of a resolved row's violations, each with `broken`, `property`, `value` and `reason`."""
        violations = ", ".join(
            f"if({constraint.violation}, {{broken: {literal(constraint.check)}, "
            f"property: {literal(constraint.property)}::TEXT, "
            f"value: {constraint.value}::TEXT, reason: {constraint.reason}}}, NULL)"
            for constraint in self.model.constraints
        )
        return f"list_filter([{violations}], lambda breach: breach IS NOT NULL)"

    def withheld_sql(self, resolved: str, claims: str) -> str:
        """Return the query for each violation, once for each record of the withheld object."""
        violations = (
            f"SELECT {OBJECT_COLUMN}, unnest({self.violations_sql}) AS breach "
            f"FROM ({resolved}) WHERE {self.is_withheld_sql}"
        )
        records = f"SELECT object, mapping, record, valid_from FROM ({claims})"
        per_record = (
            "SELECT DISTINCT mapping, record, valid_from, object::TEXT AS object, breach.* "
            f"FROM ({records}) JOIN ({violations}) ON object = {OBJECT_COLUMN}"
        )
        return f"SELECT {idents(WITHHELD_COLUMNS)} FROM ({per_record})"

    def _without_held_sql(self, claims: str) -> str:
        """Return the claims with NULL for each reference that is held back at their instant."""
        if not self.held:
            return claims
        for prop in self.model.references:
            value = prop.value_column
            claims = (
                f"SELECT r.* REPLACE (if(h.record IS NULL, r.{value}, NULL) AS {value}) FROM ({claims}) r "
                f"LEFT JOIN (FROM ({self.held}) WHERE property = {literal(prop.name)}) h "
                f"ON h.record = r.record AND h.object = r.object::TEXT AND h.value = r.{value}::TEXT "
                "AND h.since <= r.instant AND r.instant < h.until"
            )
        return claims

    def _pick_by_grouping_sql(self, claims: str) -> str:
        """Return the query for the winning values, for any number of claims per object."""
        selected = [f"object AS {OBJECT_COLUMN}", f"instant AS {INSTANT_COLUMN}"]
        for prop in self.model.stored_properties:
            if prop.many:
                selected.append(f"{as_set_sql(f'flatten(list({prop.value_column}))')} AS {ident(prop.name)}")
                origins = _origins_sql(prop.value_column, "record")
                selected.append(f"flatten(list({origins})) AS {winner_column(prop.name)}")
                continue
            order = f"({', '.join(self._precedence_terms(prop))}, record, {prop.value_column})"
            if prop.name in self.model.keys:
                value = f"min({prop.value_column})" if self.model.is_link else "object"
            elif prop.type == "DOUBLE":
                # arg_min passes its value through a sort key, which loses the sign of -0.0.
                value = f"arg_min({prop.value_column}::TEXT, {order})::DOUBLE"
            else:
                value = f"arg_min({prop.value_column}, {order})"
            record = f"arg_min(if({self.model.has_value_sql(prop)}, record, NULL), {order})"
            selected += [f"{value} AS {ident(prop.name)}", f"{record} AS {winner_column(prop.name)}"]
        return f"SELECT {', '.join(selected)} FROM ({claims}) GROUP BY object, instant"

    def _pick_by_joining_sql(self, claims: str) -> str:
        """Return the query for the winning values, for objects with at most one claim from each mapping.

            SELECT CASE WHEN <m0 has a name, and m1 does not beat it> THEN m0.v_name
                        WHEN <m1 has a name> THEN m1.v_name END AS name, ...
            FROM (<claims of crm>) m0 FULL JOIN (<claims of erp>) m1 USING (object)

        Ties go to the first record by id. An id starts with "mapping:", so sorting the mappings that way settles them.
        """
        mappings = sorted(self.model.mappings, key=lambda name: f"{name}:")
        aliases = {name: f"m{number}" for number, name in enumerate(mappings)}
        instants = ", ".join(f"{alias}.instant" for alias in aliases.values())
        selected = [f"object AS {OBJECT_COLUMN}", f"coalesce({instants}) AS {INSTANT_COLUMN}"]
        for prop in self.model.stored_properties:
            is_key = prop.name in self.model.keys
            prefixes = [f"{alias}." for name, alias in aliases.items() if is_key or name in prop.fed_by]
            if prop.many:
                selected += _joined_set_columns(prop, prefixes)
                continue
            if not is_key:
                value = self._winning_sql(prop, prefixes, prop.value_column)
            elif self.model.is_link:
                value = f"coalesce({', '.join(prefix + prop.value_column for prefix in prefixes)})"
            else:
                value = "object"
            record = self._winning_sql(prop, prefixes, "record")
            selected.append(f"({value})::{prop.type} AS {ident(prop.name)}")
            selected.append(f"({record})::TEXT AS {winner_column(prop.name)}")
        first, *others = [f"(FROM ({claims}) WHERE mapping = {literal(name)}) {aliases[name]}" for name in mappings]
        joins = "".join(f" FULL JOIN {table} USING (object)" for table in others)
        return f"SELECT {', '.join(selected)} FROM {first}{joins}"

    def _winning_sql(self, prop: PropertyDef, prefixes: list[str], column: str) -> str:
        """Return SQL for a column of the joined claim that wins a property."""
        cases = [
            f"WHEN {self._wins_sql(prop, prefix, prefixes[index + 1 :])} THEN {prefix}{column}"
            for index, prefix in enumerate(prefixes)
        ]
        return f"CASE {' '.join(cases)} END" if cases else "NULL"

    def _wins_sql(self, prop: PropertyDef, prefix: str, later_prefixes: list[str]) -> str:
        """Return the condition that one joined claim has a value, and none of the later ones has a better one."""
        conditions = [self.model.has_value_sql(prop, prefix)]
        for other in later_prefixes:
            ranks_first = _sorts_no_later_sql(self._precedence_terms(prop, prefix), self._precedence_terms(prop, other))
            conditions.append(f"(({self.model.has_value_sql(prop, other)}) IS NOT TRUE OR {ranks_first})")
        return " AND ".join(conditions)

    def _precedence_terms(self, prop: PropertyDef, prefix: str = "") -> list[str]:
        """Return the sort key for a property. A key that has become an alias loses to the object's own."""
        terms = precedence_terms(prop, prefix)
        if self.model.merges and prop.name in self.model.keys:
            return [f"({prefix}{prop.value_column} <> {prefix}object)", *terms]
        return terms

    def _finish_sql(self, winners: str) -> str:
        """Return the winning values with the removals and edits applied, and the derived properties added."""
        rows = winners
        if self.removals:
            is_removed = (
                f"x.object = {OBJECT_COLUMN}::TEXT AND x.since <= {INSTANT_COLUMN} AND {INSTANT_COLUMN} < x.until"
            )
            rows = f"FROM ({rows}) ANTI JOIN ({self.removals}) x ON {is_removed}"
        for name, edits in self.edit_queries.items():
            if self.model.get_property(name).many:
                rows = _with_set_edits_sql(rows, name, edits)
                continue
            value = "e.value"
            if self.held and self.model.get_property(name).one_to_one:
                # Even an edit can lose its target to another object.
                is_held = f"h.record = e.record AND h.since <= {INSTANT_COLUMN} AND {INSTANT_COLUMN} < h.until"
                value = f"if(EXISTS (FROM ({self.held}) h WHERE {is_held}), NULL, e.value)"
            rows = (
                f"SELECT r.* REPLACE (if(e.record IS NULL, r.{ident(name)}, {value}) AS {ident(name)}, "
                f"coalesce(e.record, {winner_column(name)}) AS {winner_column(name)}) "
                f"FROM ({rows}) r LEFT JOIN ({edits}) e "
                f"ON e.object = {OBJECT_COLUMN}::TEXT AND e.since <= {INSTANT_COLUMN} AND {INSTANT_COLUMN} < e.until"
            )
        return with_derived_sql(self.model, rows)


def _joined_set_columns(prop: PropertyDef, prefixes: list[str]) -> list[str]:
    """Return the SELECT items for a set and for its origins, given the aliases of the joined claims that feed it."""
    stated = [(prefix + prop.value_column, f"{prefix}record") for prefix in prefixes]
    stated = stated or [(f"NULL::{prop.type}", "NULL::TEXT")]
    values = f"list_concat({', '.join(values for values, _ in stated)}, [])"
    if len(stated) > 1:
        values = as_set_sql(values)
    origins = f"list_concat({', '.join(_origins_sql(*each) for each in stated)}, [])"
    return [f"{values} AS {ident(prop.name)}", f"{origins} AS {winner_column(prop.name)}"]


def _with_set_edits_sql(rows: str, name: str, edits: str) -> str:
    """Return the rows with the values that edits add to a set, and without those that they remove.

    At any instant, at most one edit of an object is valid for each value.
    """
    column, winner = ident(name), winner_column(name)
    by_object = (
        f"SELECT object, list(struct_pack(value, record, removes, since, until)) AS edits FROM ({edits}) GROUP BY 1"
    )
    is_valid = f"{ELEMENT}.since <= {INSTANT_COLUMN} AND {INSTANT_COLUMN} < {ELEMENT}.until"
    removed = transform_sql(filter_sql("e.edits", f"{is_valid} AND {ELEMENT}.removes"), f"{ELEMENT}.value")
    added = filter_sql("e.edits", f"{is_valid} AND NOT {ELEMENT}.removes")
    added_origins = transform_sql(added, f"{{value: {ELEMENT}.value, record: {ELEMENT}.record}}")
    kept_origins = filter_sql(f"r.{winner}", f"NOT list_contains({removed}, {ELEMENT}.value)")
    origins = f"list_concat({kept_origins}, {added_origins})"
    values = as_set_sql(transform_sql(origins, f"{ELEMENT}.value"))
    return (
        f"SELECT r.* REPLACE (if(e.edits IS NULL, r.{column}, {values}) AS {column}, "
        f"if(e.edits IS NULL, r.{winner}, {origins}) AS {winner}) "
        f"FROM ({rows}) r LEFT JOIN ({by_object}) e ON e.object = {OBJECT_COLUMN}::TEXT"
    )


def _sorts_no_later_sql(left: list[str], right: list[str]) -> str:
    """Return `left <= right` for two sort keys, term by term: (a1 < b1 OR a1 = b1 AND a2 <= b2)."""
    if len(left) == 1:
        return f"{left[0]} <= {right[0]}"
    return f"({left[0]} < {right[0]} OR {left[0]} = {right[0]} AND {_sorts_no_later_sql(left[1:], right[1:])})"
