"""Rows of one version of a type as rows of another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.model import TypeModel, TypeVersion
from forge_dagster.ontology.values.conversion import (
    FAULT_LIST_TYPE,
    Conversion,
    fault_list_sql,
    limit_faults,
    try_sql,
    with_conversions_sql,
)
from forge_dagster.sql.engine import Engine, empty_table_sql, values_sql

#: A list of the values in a row that do not fit their new form.
MIGRATION_FAULTS = f"{INTERNAL_PREFIX}misfits"
#: A row of a type, with each value as text.
TextRow = Mapping[str, str | None]


def downgrade_sql(model: TypeModel, objects: str, number: int, along: Sequence[str] = ()) -> str:
    """Objects of the present version in an earlier one. The internal columns `along` stay as they are."""
    for version in reversed(model.earlier[number - 1 :] or [model]):
        values = {name: formula.sql for name, formula in version.backward.items()}
        picks = [
            f"CAST({values.get(name, ident(name))} AS {t}) AS {ident(name)}" for name, t in version.columns.items()
        ]
        objects = f"SELECT {', '.join([*picks, *along])} FROM ({objects})"
    return objects


def downgrade_failures_sql(model: TypeModel, number: int, engine: Engine, objects: str) -> str:
    """The `object`s for which a `backward` fails on the way to an earlier version."""
    failed = f"{INTERNAL_PREFIX}failed"
    objects = (
        f"SELECT *, concat_ws('|', {idents(model.keys)}) AS {INTERNAL_PREFIX}key, false AS {failed} FROM ({objects})"
    )
    for version, newer in reversed(list(pairwise(model.versions[number - 1 :]))):
        tried = {
            name: try_sql(engine, f"CAST({formula.sql} AS {version.columns[name]})", empty_table_sql(newer.columns))
            for name, formula in version.backward.items()
        }
        picks = [f"({tried[name]}).v AS {ident(name)}" if name in tried else ident(name) for name in version.columns]
        fails = " OR ".join([failed, *(f"{each} IS NULL" for each in tried.values())])
        objects = f"SELECT {', '.join(picks)}, {INTERNAL_PREFIX}key, {fails} AS {failed} FROM ({objects})"
    return f"SELECT {INTERNAL_PREFIX}key AS object FROM ({objects}) WHERE {failed}"


def source_properties(versions: Sequence[TypeVersion]) -> dict[str, frozenset[str]]:
    """For each stored property of the last version that has values from the first: the properties there.

    One that a migration fills with a constant is made from none.
    """
    found = {prop.name: frozenset([prop.name]) for prop in versions[0].stored_properties}
    for old, new in pairwise(versions):
        uses = {prop.name: (prop.name,) for prop in new.stored_properties} | {
            n: each.uses for n, each in old.forward.items()
        }
        found = {
            name: frozenset(origin for each in used for origin in found.get(each, ()))
            for name, used in uses.items()
            if not used or not found.keys().isdisjoint(used)
        }
    return found


def successor_properties(versions: Sequence[TypeVersion], names: Iterable[str]) -> list[str]:
    """The properties of the last version that these of the first flow into."""
    old = set(names)
    return [name for name, origins in source_properties(versions).items() if origins & old]


@dataclass(frozen=True)
class RecordMigrator:
    """Carries rows from the version `number` to the present one."""

    engine: Engine
    model: TypeModel
    from_version: int

    @property
    def _versions(self) -> tuple[TypeVersion, ...]:
        return self.model.versions[self.from_version - 1 :]

    @property
    def changes_keys(self) -> bool:
        """Whether an object may have another key by now."""
        return any(
            old.keys != new.keys or not old.forward.keys().isdisjoint(new.keys) for old, new in pairwise(self._versions)
        )

    @cached_property
    def sources(self) -> dict[str, frozenset[str]]:
        return source_properties(self._versions)

    def successors(self, names: Iterable[str]) -> list[str]:
        """The present properties that these of the old version flow into."""
        return successor_properties(self._versions, names)

    def editable_successors(self, names: Iterable[str]) -> list[str]:
        """The present properties that an edit of these sets."""
        return [name for name in self.successors(names) if name not in self.model.keys]

    def migrate_values(self, rows: Sequence[TextRow]) -> list[tuple[TextRow, dict[str, str]]]:
        """A few rows in the present version, each with the reason for every value that does not fit."""
        slots, place = self._versions[0].stored_properties, f"{INTERNAL_PREFIX}place"
        given = values_sql(
            {place: "BIGINT", **{prop.name: TEXT for prop in slots}},
            ([number, *(row.get(prop.name) for prop in slots)] for number, row in enumerate(rows)),
        )
        typed = ", ".join(f"{ident(prop.name)}::{prop.type} AS {ident(prop.name)}" for prop in slots)
        texts = ", ".join(f"{ident(prop.name)}: {ident(prop.name)}::TEXT" for prop in self.model.stored_properties)
        carried = self.objects_sql(f"SELECT {place}, {typed} FROM ({given})", [place])
        found = self.engine.rows(f"SELECT {{{texts}}}, {MIGRATION_FAULTS} FROM ({carried}) ORDER BY {place}")
        return [(row, {each["property"]: each["reason"] for each in misfits}) for row, misfits in found]

    def objects_sql(self, rows: str, along: Sequence[str] = ()) -> str:
        """`rows` has a column for each stored property. The result has MISFITS too, and the internal ones `along`."""
        return self._checked(self._forward(rows, along))

    def _forward(self, rows: str, along: Sequence[str]) -> str:
        rows = f"SELECT *, []::{FAULT_LIST_TYPE} AS {MIGRATION_FAULTS} FROM ({rows})"
        for old, new in pairwise(self._versions):
            held = {prop.name: prop.type for prop in old.stored_properties}
            conversions = {}
            for number, (name, formula) in enumerate(old.forward.items()):
                conversions[name] = Conversion.of_sql(
                    self.engine, f"{INTERNAL_PREFIX}m{number}", formula.sql, empty_table_sql(held)
                )
                conversions[name].to_property(self.engine, new.get_property(name))
            values = {name: ident(name) for name in held} | {name: each.value for name, each in conversions.items()}
            picks = [
                f"CAST({values.get(s.name, 'NULL')} AS {s.type}) AS {ident(s.name)}" for s in new.stored_properties
            ]
            picks += [f"{MIGRATION_FAULTS} || {fault_list_sql(conversions.items())} AS {MIGRATION_FAULTS}", *along]
            rows = f"SELECT {', '.join(picks)} FROM ({with_conversions_sql(rows, list(conversions.values()))})"
        return rows

    def _checked(self, rows: str) -> str:
        checks = {
            prop.name: Conversion.of_value("", ident(prop.name), prop.type) for prop in self.model.stored_properties
        }
        for prop in self.model.stored_properties:
            checks[prop.name].faults += limit_faults(prop, ident(prop.name))
        misfits = fault_list_sql((name, each) for name, each in checks.items() if each.faults)
        return f"SELECT * REPLACE ({MIGRATION_FAULTS} || {misfits} AS {MIGRATION_FAULTS}) FROM ({rows})"

    def records_sql(self, rows: str, columns: Sequence[str]) -> str:
        """Rows of records with these columns, each property's arrival included if they have `arrived`.

        What does not fit is added to their `faults`. A row keeps only what its mapping gives in the present version.
        """
        old, model, row = self.model.at_version(self.from_version), self.model, f"{INTERNAL_PREFIX}row"
        given = [
            f"if({old.has_value_sql(prop)}, {prop.value_column}, NULL) AS {ident(prop.name)}"
            for prop in old.stored_properties
        ]
        whole = f"struct_pack({', '.join(f'{ident(name)} := {ident(name)}' for name in columns)}) AS {row}"
        carried = self._forward(f"SELECT {', '.join(given)}, {whole} FROM ({rows})", [row])
        fed = ", ".join(
            f"if({row}.mapping IN {literal(prop.fed_by)}::TEXT[], {ident(prop.name)}, NULL) AS {ident(prop.name)}"
            for prop in model.stored_properties
        )
        own = {
            ident(name) for prop in old.stored_properties for name in (f"{p}_{prop.name}" for p in ("v", "at", "of"))
        }
        picks = {ident(name): f"{row}.{ident(name)}" for name in columns if ident(name) not in own}
        misfits = [f"{row}.faults" if "faults" in columns else "NULL", MIGRATION_FAULTS]
        for prop in model.stored_properties:
            origins = [old.get_property(name) for name in sorted(self.sources.get(prop.name, ()))]
            picks[prop.value_column] = ident(prop.name)
            if prop.name in model.keys and prop.kind == "text":
                picks[prop.value_column] = f"coalesce({ident(prop.name)}, {row}.record)"
            elif prop.name in model.keys and not prop.by_record:
                empty_key = (
                    f"[{{property: {literal(prop.name)}, value: NULL, reason: 'the key is empty'}}]::{FAULT_LIST_TYPE}"
                )
                misfits.append(f"if({ident(prop.name)} IS NULL, {empty_key}, NULL)")
            if prop.by_record:
                named = [
                    f"{row}.{s.target_record_column}" for s in origins if s.target_record_column in map(ident, columns)
                ]
                picks[prop.target_record_column] = f"coalesce({', '.join([*named, 'NULL::TEXT'])})"
            if "arrived" in columns:
                times = [f"coalesce({row}.{s.arrival_column}, {row}.arrived)" for s in origins] or [f"{row}.arrived"]
                picks[prop.arrival_column] = f"nullif(greatest({', '.join(times)}), {row}.arrived)"
        picks["faults"] = f"nullif(list_concat({', '.join(misfits)}), [])"
        picks.pop('"faults"', None)
        order = [name for name in map(ident, model.record_columns) if name in picks] + ["faults"]
        listed = ", ".join(f"{picks[name]} AS {name}" for name in dict.fromkeys([*order, *picks]))
        return f"SELECT {listed} FROM ({self._checked(f'SELECT * REPLACE ({fed}) FROM ({carried})')})"
