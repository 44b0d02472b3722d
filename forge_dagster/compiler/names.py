"""The tables of a project, found by name ignoring case."""

import re
from dataclasses import dataclass, field

from forge_dagster.errors import ForgeError, InvalidError, Place, suggest
from forge_dagster.plan.files import is_data
from forge_dagster.tables import unversioned

RESERVED = ("raw", "history", "objects", "links", "statements", "identity", "forge", "parameters", "previous")


class BrokenError(ForgeError):
    """Names a table whose own declaration is at fault. That is reported already, so this says nothing."""

    def __init__(self) -> None:
        super().__init__("")
        self.problems = ()


@dataclass
class Names:
    """`broken` holds the tables, and the files, that could not be loaded.

    `retired` gathers whatever still names each retired version of a type, by its table in lower case.
    """

    broken: set[str]
    retired: dict[str, list[str]] = field(default_factory=dict)
    _tables: dict[str, tuple[str, Place]] = field(default_factory=dict)

    def claim(self, name: str, place: Place, namespace: str = "") -> str:
        if not name.strip() or re.search(r"[./\\\x00-\x1f]", name):
            raise InvalidError(f'"{name}" cannot be a name.', place, "Use one without dots and slashes.")
        if not namespace and name.lower() in RESERVED:
            raise InvalidError(f'The name "{name}" is reserved.', place, "Choose another.")
        table = f"{namespace}.{name}" if namespace else name
        if table.lower() in self._tables:
            first, there = self._tables[table.lower()]
            raise InvalidError(f"{there} already declares {first}.", place, "Names must differ by more than case.")
        self._tables[table.lower()] = table, place
        return table

    @property
    def tables(self) -> list[str]:
        return [table for table, _ in self._tables.values()]

    def is_broken(self, name: str) -> bool:
        return unversioned(name.lower()) in (broken.lower() for broken in self.broken)

    def resolve(self, name: str, place: Place, user: str = "") -> str:
        """`user` says what names the table, where its place does not."""
        if name.lower() in self.retired:
            self.retired[name.lower()].append(f"{user} ({place})" if user else str(place))
            raise BrokenError
        if name.lower() in self._tables:
            return self._tables[name.lower()][0]
        if self.is_broken(name) or ("forge.yaml" in self.broken and not any(b.startswith("raw.") for b in self.broken)):
            raise BrokenError
        namespace, _, rest = name.lower().partition(".")
        if namespace == "history" and f"raw.{rest}" in self._tables:
            raise InvalidError(f"{rest} has no history.", place, "Give that source a key.")
        if is_data(name) or name.lower().endswith(".gz"):
            hint = "Declare the files as a source in forge.yaml, and read that by its name."
            raise InvalidError(f'"{name}" is a file, not a declared input.', place, hint)
        raise InvalidError(f'There is no table "{name}".', place, suggest(name, self.tables))
