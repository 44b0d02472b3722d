"""The names of a project's tables while it is being compiled. Like DuckDB, FORGE ignores their case."""

import re
from dataclasses import dataclass, field

from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE, is_data
from forge_dagster.core.table_names import Namespace, TableName, unversioned
from forge_dagster.core.wording import suggest

#: No dataset may have one of these names. They are namespaces, or the special arguments of a Python transform.
RESERVED = ("raw", "history", "objects", "links", "statements", "identity", "forge", "parameters", "previous")


class AlreadyReportedError(ForgeError):
    """Stops compiling something that depends on a faulty declaration, without reporting a second error for it."""

    def __init__(self) -> None:
        super().__init__("")
        self.problems = ()


@dataclass
class TableRegistry:
    """Every declaration registers its tables first. After that, the names that steps read can be resolved."""

    #: The tables and files whose declarations could not be loaded.
    broken: set[str]
    #: For each retired version of a type, in lower case: the places that still use it.
    retired: dict[str, list[str]] = field(default_factory=dict)
    _tables: dict[str, tuple[str, Location]] = field(default_factory=dict)

    def register(self, name: str, location: Location, namespace: Namespace = Namespace.DATASETS) -> str:
        """Add a table and return its full name. Raise if the name is not allowed or is taken."""
        if not name.strip() or re.search(r"[./\\\x00-\x1f]", name):
            raise InvalidError(f'"{name}" cannot be a name.', location, "Use one without dots and slashes.")
        if namespace is Namespace.DATASETS and name.lower() in RESERVED:
            raise InvalidError(f'The name "{name}" is reserved.', location, "Choose another.")
        table = namespace.table(name)
        if table.lower() in self._tables:
            first, first_location = self._tables[table.lower()]
            raise InvalidError(
                f"{first_location} already declares {first}.",
                location,
                "Names must differ by more than case.",
                code=ErrorCode.DUPLICATE_NAME,
                fields={"table": table},
            )
        self._tables[table.lower()] = table, location
        return table

    @property
    def tables(self) -> list[str]:
        return [table for table, _ in self._tables.values()]

    def is_broken(self, name: str) -> bool:
        return unversioned(name.lower()) in (broken.lower() for broken in self.broken)

    def resolve(self, name: str, location: Location, user: str = "") -> str:
        """Return the declared spelling of a table's name, or raise.

        `user` describes what names the table, such as "the action move", for the error about a retired version.
        """
        folded = name.lower()
        if folded in self.retired:
            self.retired[folded].append(f"{user} ({location})" if user else str(location))
            raise AlreadyReportedError
        if folded in self._tables:
            return self._tables[folded][0]
        if self.is_broken(name) or self._are_sources_unknown():
            raise AlreadyReportedError

        parsed = TableName.parse(folded)
        if parsed.namespace is Namespace.HISTORY and parsed.in_namespace(Namespace.RAW) in self._tables:
            message, hint = f"{parsed.name} has no history.", "Give that source a key."
        elif is_data(name) or folded.endswith(".gz"):
            message = f'"{name}" is a file, not a declared input.'
            hint = "Declare the files as a source in forge.yaml, and read that by its name."
        else:
            message, hint = f'There is no table "{name}".', suggest(name, self.tables)
        raise InvalidError(message, location, hint, code=ErrorCode.UNKNOWN_NAME, fields={"table": name})

    def _are_sources_unknown(self) -> bool:
        """Return whether forge.yaml is so broken that not even the names of its sources could be read."""
        return CONFIG_FILE in self.broken and not any(TableName.parse(name).is_raw for name in self.broken)
