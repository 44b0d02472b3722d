"""Rows of one version of a type as rows of another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine, constant, empty
from forge_dagster.ontology.conversion import FAULTS, Conversion, attempted, limits, listed_faults, with_steps
from forge_dagster.ontology.model import Model, Version
from forge_dagster.quoting import ident, idents, literal
from forge_dagster.tables import INTERNAL

#: A list of the values in a row that do not fit their new form.
MISFITS = f"{INTERNAL}misfits"
#: A row of a type, with each value as text.
Row = Mapping[str, str | None]


def older(model: Model, objects: str, number: int, along: Sequence[str] = ()) -> str:
    """Objects of the present version in an earlier one. The internal columns `along` stay as they are."""
    for version in reversed(model.earlier[number - 1 :] or [model]):
        values = {name: formula.sql for name, formula in version.backward.items()}
        picks = [
            f"CAST({values.get(name, ident(name))} AS {t}) AS {ident(name)}" for name, t in version.columns.items()
        ]
        objects = f"SELECT {', '.join([*picks, *along])} FROM ({objects})"
    return objects


def unreadable(model: Model, number: int, engine: Engine, objects: str) -> str:
    """The `object`s for which a `backward` fails on the way to an earlier version."""
    failed = f"{INTERNAL}failed"
    objects = f"SELECT *, concat_ws('|', {idents(model.keys)}) AS {INTERNAL}key, false AS {failed} FROM ({objects})"
    for version, newer in reversed(list(pairwise(model.versions[number - 1 :]))):
        tried = {
            name: attempted(engine, f"CAST({formula.sql} AS {version.columns[name]})", empty(newer.columns))
            for name, formula in version.backward.items()
        }
        picks = [f"({tried[name]}).v AS {ident(name)}" if name in tried else ident(name) for name in version.columns]
        fails = " OR ".join([failed, *(f"{each} IS NULL" for each in tried.values())])
        objects = f"SELECT {', '.join(picks)}, {INTERNAL}key, {fails} AS {failed} FROM ({objects})"
    return f"SELECT {INTERNAL}key AS object FROM ({objects}) WHERE {failed}"


def made_from(versions: Sequence[Version]) -> dict[str, frozenset[str]]:
    """For each stored property of the last version that has values from the first: the properties there.

    One that a migration fills with a constant is made from none.
    """
    found = {slot.name: frozenset([slot.name]) for slot in versions[0].stored}
    for old, new in pairwise(versions):
        uses = {slot.name: (slot.name,) for slot in new.stored} | {n: each.uses for n, each in old.forward.items()}
        found = {
            name: frozenset(origin for each in used for origin in found.get(each, ()))
            for name, used in uses.items()
            if not used or not found.keys().isdisjoint(used)
        }
    return found


def heirs_of(versions: Sequence[Version], names: Iterable[str]) -> list[str]:
    """The properties of the last version that these of the first flow into."""
    old = set(names)
    return [name for name, origins in made_from(versions).items() if origins & old]


@dataclass(frozen=True)
class Carrier:
    """Carries rows from the version `number` to the present one."""

    engine: Engine
    model: Model
    number: int

    @property
    def _versions(self) -> tuple[Version, ...]:
        return self.model.versions[self.number - 1 :]

    @property
    def rekeys(self) -> bool:
        """Whether an object may have another key by now."""
        return any(
            old.keys != new.keys or not old.forward.keys().isdisjoint(new.keys) for old, new in pairwise(self._versions)
        )

    @cached_property
    def made_from(self) -> dict[str, frozenset[str]]:
        return made_from(self._versions)

    def touched(self, names: Iterable[str]) -> list[str]:
        """The present properties that these of the old version flow into."""
        return heirs_of(self._versions, names)

    def editable(self, names: Iterable[str]) -> list[str]:
        """The present properties that an edit of these sets."""
        return [name for name in self.touched(names) if name not in self.model.keys]

    def texts(self, rows: Sequence[Row]) -> list[tuple[Row, dict[str, str]]]:
        """A few rows in the present version, each with the reason for every value that does not fit."""
        slots, place = self._versions[0].stored, f"{INTERNAL}place"
        given = constant(
            {place: "BIGINT", **{slot.name: TEXT for slot in slots}},
            ([number, *(row.get(slot.name) for slot in slots)] for number, row in enumerate(rows)),
        )
        typed = ", ".join(f"{ident(slot.name)}::{slot.type} AS {ident(slot.name)}" for slot in slots)
        texts = ", ".join(f"{ident(slot.name)}: {ident(slot.name)}::TEXT" for slot in self.model.stored)
        carried = self.objects(f"SELECT {place}, {typed} FROM ({given})", [place])
        found = self.engine.rows(f"SELECT {{{texts}}}, {MISFITS} FROM ({carried}) ORDER BY {place}")
        return [(row, {each["property"]: each["reason"] for each in misfits}) for row, misfits in found]

    def objects(self, rows: str, along: Sequence[str] = ()) -> str:
        """`rows` has a column for each stored property. The result has MISFITS too, and the internal ones `along`."""
        return self._checked(self._forward(rows, along))

    def _forward(self, rows: str, along: Sequence[str]) -> str:
        rows = f"SELECT *, []::{FAULTS} AS {MISFITS} FROM ({rows})"
        for old, new in pairwise(self._versions):
            held = {slot.name: slot.type for slot in old.stored}
            conversions = {}
            for number, (name, formula) in enumerate(old.forward.items()):
                conversions[name] = Conversion.of_sql(self.engine, f"{INTERNAL}m{number}", formula.sql, empty(held))
                conversions[name].to_slot(self.engine, new.slot(name))
            values = {name: ident(name) for name in held} | {name: each.value for name, each in conversions.items()}
            picks = [f"CAST({values.get(s.name, 'NULL')} AS {s.type}) AS {ident(s.name)}" for s in new.stored]
            picks += [f"{MISFITS} || {listed_faults(conversions.items())} AS {MISFITS}", *along]
            rows = f"SELECT {', '.join(picks)} FROM ({with_steps(rows, list(conversions.values()))})"
        return rows

    def _checked(self, rows: str) -> str:
        checks = {slot.name: Conversion.of_value("", ident(slot.name), slot.type) for slot in self.model.stored}
        for slot in self.model.stored:
            checks[slot.name].faults += limits(slot, ident(slot.name))
        misfits = listed_faults((name, each) for name, each in checks.items() if each.faults)
        return f"SELECT * REPLACE ({MISFITS} || {misfits} AS {MISFITS}) FROM ({rows})"

    def records(self, rows: str, columns: Sequence[str]) -> str:
        """Rows of records with these columns, each property's arrival included if they have `arrived`.

        What does not fit is added to their `faults`. A row keeps only what its mapping gives in the present version.
        """
        old, model, row = self.model.as_of(self.number), self.model, f"{INTERNAL}row"
        given = [f"if({old.states(slot)}, {slot.value}, NULL) AS {ident(slot.name)}" for slot in old.stored]
        whole = f"struct_pack({', '.join(f'{ident(name)} := {ident(name)}' for name in columns)}) AS {row}"
        carried = self._forward(f"SELECT {', '.join(given)}, {whole} FROM ({rows})", [row])
        fed = ", ".join(
            f"if({row}.mapping IN {literal(slot.fed_by)}::TEXT[], {ident(slot.name)}, NULL) AS {ident(slot.name)}"
            for slot in model.stored
        )
        own = {ident(name) for slot in old.stored for name in (f"{p}_{slot.name}" for p in ("v", "at", "of"))}
        picks = {ident(name): f"{row}.{ident(name)}" for name in columns if ident(name) not in own}
        misfits = [f"{row}.faults" if "faults" in columns else "NULL", MISFITS]
        for slot in model.stored:
            origins = [old.slot(name) for name in sorted(self.made_from.get(slot.name, ()))]
            picks[slot.value] = ident(slot.name)
            if slot.name in model.keys and slot.kind == "text":
                picks[slot.value] = f"coalesce({ident(slot.name)}, {row}.record)"
            elif slot.name in model.keys and not slot.by_record:
                empty_key = f"[{{property: {literal(slot.name)}, value: NULL, reason: 'the key is empty'}}]::{FAULTS}"
                misfits.append(f"if({ident(slot.name)} IS NULL, {empty_key}, NULL)")
            if slot.by_record:
                named = [f"{row}.{s.target_record}" for s in origins if s.target_record in map(ident, columns)]
                picks[slot.target_record] = f"coalesce({', '.join([*named, 'NULL::TEXT'])})"
            if "arrived" in columns:
                times = [f"coalesce({row}.{s.own_arrival}, {row}.arrived)" for s in origins] or [f"{row}.arrived"]
                picks[slot.own_arrival] = f"nullif(greatest({', '.join(times)}), {row}.arrived)"
        picks["faults"] = f"nullif(list_concat({', '.join(misfits)}), [])"
        picks.pop('"faults"', None)
        order = [name for name in map(ident, model.record_columns) if name in picks] + ["faults"]
        listed = ", ".join(f"{picks[name]} AS {name}" for name in dict.fromkeys([*order, *picks]))
        return f"SELECT {listed} FROM ({self._checked(f'SELECT * REPLACE ({fed}) FROM ({carried})')})"
