"""Reads and updates ontology/versions.lock, which lists every definition that each type has had."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from forge_dagster.config.yaml import as_yaml, parse_documents, read_document
from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location
from forge_dagster.core.project_files import LOCK_FILE
from forge_dagster.ontology.versions.spec import TypeDefinition

_HEADER = "# Written by forge check and forge build. Commit it, and do not edit it.\n"
_RESTORE = "Restore the file from Git. If that cannot be done, delete it: the versions that were built come back."


def parse_definition(text: str) -> TypeDefinition:
    """Parse a definition that FORGE has written itself, and that is therefore valid."""
    [(document, location)] = parse_documents(text, LOCK_FILE)
    definition = TypeDefinition.parse(document, location, Diagnostics())
    assert definition is not None
    return definition


@dataclass
class VersionLock:
    """What the lock file holds, and what it should hold. Both list each type's definitions from version 1."""

    in_file: Mapping[str, list[TypeDefinition]]
    #: Whether the file is that of a Git branch which lacks the released commit.
    lacks_release: bool = False
    #: Filled by `record_definition` while the project is compiled.
    wanted: dict[str, list[TypeDefinition]] = field(default_factory=dict)

    @classmethod
    def read(cls, root: Path, lacks_release: bool) -> Self:
        """Read the project's lock file, which may be missing. Raise if it is damaged."""
        if not (root / LOCK_FILE).exists():
            return cls({})
        diagnostics = Diagnostics()
        in_file = {}
        with diagnostics.collect():
            document = read_document(root, LOCK_FILE)
            for name, versions in document.items():
                in_file[name] = _parse_versions(name, versions, document.locations[name], diagnostics)
        if diagnostics.errors:
            first = diagnostics.errors[0]
            raise InvalidError.of(replace(first, location=first.location or Location(LOCK_FILE), hint=_RESTORE))
        return cls(in_file, lacks_release)

    def record_definition(
        self, name: str, current: TypeDefinition, built: list[TypeDefinition], migrated_to: int
    ) -> list[TypeDefinition]:
        """Note a type's current definition, and return all of its definitions from version 1.

        Those that production has `built` are fixed, and so are those before the version that the last migration leads
        to. If the newest one is not fixed, a change rewrites it, so that editing a draft makes no new version.
        Where the file and the store disagree, the store is right.
        """
        definitions = list(self.in_file.get(name, ()))
        if not _are_same(definitions[: len(built)], built):
            if self.lacks_release and definitions:
                raise InvalidError(
                    f"Production has {name}@{len(built)}, which this branch lacks.",
                    Location(LOCK_FILE),
                    "Merge the mainline into it.",
                    code=ErrorCode.LOCK_OUTDATED,
                    fields={"type": name, "version": len(built)},
                )
            definitions = list(built)
        if definitions and not _are_same(definitions[-1:], [current]):
            definitions = definitions[: max(len(built), len(definitions) - 1, migrated_to - 1)]
        if not _are_same(definitions[-1:], [current]):
            definitions.append(current)
        self.wanted[name] = definitions
        return definitions

    @property
    def changed_types(self) -> list[str]:
        """The types for which the file has to be written, such as `Customer@2`. One that is gone has no version."""
        changed = []
        for name in {**self.wanted, **self.in_file}:
            wanted = self.wanted.get(name, [])
            if not _are_same(self.in_file.get(name, []), wanted):
                changed.append(f"{name}@{len(wanted)}" if wanted else name)
        return changed

    @property
    def text(self) -> str:
        """The content that the file should have."""
        document: dict[str, Any] = {
            name: {number: definition.written for number, definition in enumerate(self.wanted[name], 1)}
            for name in sorted(self.wanted)
        }
        return _HEADER + (as_yaml(document) if document else "")


def _parse_versions(name: str, versions: Any, location: Location, diagnostics: Diagnostics) -> list[TypeDefinition]:
    """Return the definitions in one type's entry of the file."""
    if not isinstance(versions, dict) or list(versions) != [str(index + 1) for index in range(len(versions))]:
        raise InvalidError(f"The versions of {name} do not count from 1.", location)
    parsed = [TypeDefinition.parse(document, location, diagnostics) for document in versions.values()]
    definitions = [definition for definition in parsed if definition]
    for definition in definitions:
        properties = definition.all_properties
        references = {key for key, spec in properties.items() if spec.to}
        if not set(definition.keys) <= properties.keys() or references != definition.targets.keys():
            raise InvalidError(f"A version of {name} is incomplete.", definition.at())
    return definitions


def _are_same(left: list[TypeDefinition], right: list[TypeDefinition]) -> bool:
    """Compare by content. `==` would also compare where each definition was written."""
    return [definition.model_dump() for definition in left] == [definition.model_dump() for definition in right]
