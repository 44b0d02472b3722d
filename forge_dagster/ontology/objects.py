"""The queries for a type's objects and for the rows that it refuses."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.datatypes import INSTANT, TEXT
from forge_dagster.quoting import ident, literal, table_ident
from forge_dagster.readers.values import Conventions, converted, present
from forge_dagster.specs.config import ReadSettings
from forge_dagster.specs.ontology import ObjectMapping, ObjectType, Property

_TYPES = {
    "text": TEXT,
    "integer": "BIGINT",
    "number": "DOUBLE",
    "boolean": "BOOLEAN",
    "date": "DATE",
    "timestamp": INSTANT,
}
REJECT_COLUMNS = dict.fromkeys(("type", "record", "property", "value", "reason"), TEXT)
#: Followed by a type's name. `forge.rejects` is the union of these tables.
REJECTS = "forge.rejects_"


def property_type(spec: Property) -> str:
    return _TYPES[spec.type] if spec.scale is None else f"DECIMAL(38,{spec.scale})"


@dataclass(frozen=True)
class ObjectQueries:
    """`feeds` holds the SQL and the type of each mapped property's value in the table `reads`.

    Property number i is `given{i}` as it comes, and `value{i}` once it has the property's type.
    """

    object_type: ObjectType
    mapping: ObjectMapping
    reads: str
    feeds: Mapping[str, tuple[str, str]]

    @property
    def objects(self) -> str:
        names = ", ".join(f"value{i} AS {ident(name)}" for i, name, _ in self._properties)
        complete = " AND ".join(f"value{i} IS NOT NULL" for i, _, spec in self._properties if spec.required)
        return f"SELECT {names} FROM ({self._resolved}) WHERE {complete or 'true'}"

    @property
    def rejects(self) -> str:
        lacking = [
            f"if(value{i} IS NULL, {_fault(name, 'NULL', f'{name} is required, so the object is withheld')}, NULL)"
            for i, name, spec in self._properties
            if spec.required
        ]
        faults = f"SELECT record, unnest(faults) AS fault FROM ({self._records})"
        if lacking:
            objects = f"SELECT records, {_listed(lacking)} AS faults FROM ({self._resolved})"
            withheld = f"SELECT unnest(records) AS record, faults FROM ({objects}) WHERE len(faults) > 0"
            faults += f" UNION ALL SELECT record, unnest(faults) FROM ({withheld})"
        name = literal(self.object_type.object)
        return f"SELECT {name} AS type, record, fault.property, fault.value, fault.reason FROM ({faults})"

    @property
    def _properties(self) -> list[tuple[int, str, Property]]:
        return [(i, name, spec) for i, (name, spec) in enumerate(self.object_type.properties.items())]

    @property
    def _records(self) -> str:
        """Each row with its record's name, its typed values and a list of its faults."""
        parts = [f"replace(replace({ident(name)}::TEXT, '\\', '\\\\'), '|', '\\|')" for name in self.mapping.key]
        record = f"{literal(self.mapping.mapping + ':')} || " + " || '|' || ".join(
            f"coalesce({part}, '')" for part in parts
        )
        given = [f"{record} AS record", f"coalesce({', '.join(parts)}) IS NULL AS nameless"]
        values = []
        faults = [f"if(nameless, {_fault(None, 'NULL', 'the columns of the record key are empty')}, NULL)"]
        for i, name, spec in self._properties:
            sql, held = self.feeds.get(name, ("NULL::TEXT", TEXT))
            given.append(f"{sql} AS given{i}")
            value = _typed(f"given{i}", held, property_type(spec))
            invalid = f"{present(f'given{i}', held, ReadSettings())} IS NOT NULL AND value{i} IS NULL"
            kind = spec.type if spec.scale is None else f"number with {spec.scale} decimal places"
            faults.append(f"if({invalid}, {_fault(name, f'given{i}', f'this is not a valid {kind}')}, NULL)")
            if name == self.object_type.key and spec.type == "text":
                value = f"if(trim({value}) <> '', {value}, record)"
            elif name == self.object_type.key:
                keyless = f"{present(f'given{i}', held, ReadSettings())} IS NULL"
                faults.append(f"if({keyless}, {_fault(name, 'NULL', 'the key is empty')}, NULL)")
            values.append(f"{value} AS value{i}")
        typed = f"SELECT *, {', '.join(values)} FROM (SELECT {', '.join(given)} FROM {table_ident(self.reads)})"
        return f"SELECT *, {_listed(faults)} AS faults FROM ({typed})"

    @property
    def _resolved(self) -> str:
        """Records with one key are one object. Among their values the first record's wins, then the least."""
        picks = [
            f"value{i}"
            if name == self.object_type.key
            else f"(min({{record: record, value: value{i}}}) FILTER (value{i} IS NOT NULL)).value AS value{i}"
            for i, name, _ in self._properties
        ]
        key = next(i for i, name, _ in self._properties if name == self.object_type.key)
        records = "list(DISTINCT record ORDER BY record) AS records"
        return f"SELECT {', '.join(picks)}, {records} FROM ({self._records}) WHERE len(faults) = 0 GROUP BY value{key}"


def _typed(value: str, held: str, type_: str) -> str:
    """No file is at hand to tell what a comma in a number means, so such text is not valid."""
    exact = converted(value, held, type_, ReadSettings(), Conventions(decimal="."))
    return f"if(contains({value}, ','), NULL, {exact})" if held == TEXT != type_ else exact


def _fault(name: str | None, value: str, reason: str) -> str:
    return f"{{property: {literal(name)}::TEXT, value: {value}::TEXT, reason: {literal(reason)}}}"


def _listed(faults: list[str]) -> str:
    return f"list_filter([{', '.join(faults)}], lambda fault: fault IS NOT NULL)"
