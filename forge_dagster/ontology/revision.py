"""What a change of a type or its mappings means for the rows that are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forge_dagster.digest import digest
from forge_dagster.ontology.mapper import Mapper
from forge_dagster.ontology.model import Model, Slot
from forge_dagster.quoting import ident, literal
from forge_dagster.readers.values import exact_cast

#: By mapping: a digest of how each property is made, and under "" of how its rows are keyed and dated.
Recipes = Mapping[str, Mapping[str, str]]


def recipes(model: Model, mappers: Sequence[Mapper]) -> Recipes:
    found = {}
    for mapper in mappers:
        own = {
            slot.name: digest(
                [supply.code for supply in mapper.gives[slot.name]],
                mapper.migrations,
                slot.kind,
                slot.unit,
                slot.target and slot.target.name,
            )
            for slot in model.stored
            if slot.name in mapper.gives
        }
        times = [supply.code for name, supply in mapper.about.items() if name != "quality"]
        found[mapper.name] = {**own, "": digest(times, [(key, own.get(key)) for key in model.keys])}
    return found


@dataclass(frozen=True)
class Revision:
    """`migrated` says that a migration has brought the stored rows into the present form."""

    then: Recipes = field(default_factory=dict)
    now: Recipes = field(default_factory=dict)
    migrated: bool = False

    def drops(self, slot: Slot | None) -> str:
        """The condition that what is stored can no longer stand in for a refused row."""
        return "false" if self.migrated else self.remakes(slot)

    def remakes(self, slot: Slot | None, of: str = "") -> str:
        """The condition that a stored row's value, or with None its key or time, would be made in another way now."""
        name = slot.name if slot else ""
        mappings = [each for each, own in self.now.items() if self.then.get(each, {}).get(name) != own.get(name)]
        return f"{of}mapping IN {literal(mappings)}" if mappings else "false"


def in_columns(rows: str, held: Mapping[str, str], columns: Mapping[str, str]) -> str:
    """A value that does not fit its column any more is NULL."""
    values = {name: exact_cast(ident(name), held[name], type_) for name, type_ in columns.items() if name in held}
    picks = (f"CAST({values.get(name, 'NULL')} AS {type_}) AS {ident(name)}" for name, type_ in columns.items())
    return f"SELECT {', '.join(picks)} FROM ({rows})"
