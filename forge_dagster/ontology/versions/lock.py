"""ontology/versions.lock: every form that each type has had."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from forge_dagster.config.yaml import as_yaml, parse_documents, read_document
from forge_dagster.core.errors import Diagnostics, InvalidError, Location
from forge_dagster.core.project_files import LOCK_FILE
from forge_dagster.ontology.versions.spec import TypeDefinition

_HEADER = "# Written by forge check and forge build. Commit it, and do not edit it.\n"
_RESTORE = "Restore the file from Git. If that cannot be done, delete it: the versions that were built come back."


def parse_definition(text: str) -> TypeDefinition:
    """A form that FORGE has written itself."""
    [(document, location)] = parse_documents(text, LOCK_FILE)
    form = TypeDefinition.parse(document, location, Diagnostics())
    assert form is not None
    return form


def _same(one: TypeDefinition, other: TypeDefinition) -> bool:
    return one.model_dump() == other.model_dump()


@dataclass
class VersionLock:
    """`found` is what the file holds, and `settled` what it should. Both list each type's forms from version 1.

    It is `behind` if it is that of a Git branch which lacks the released commit.
    """

    found: Mapping[str, list[TypeDefinition]]
    behind: bool = False
    settled: dict[str, list[TypeDefinition]] = field(default_factory=dict)

    @classmethod
    def read(cls, root: Path, behind: bool) -> Self:
        if not (root / LOCK_FILE).exists():
            return cls({})
        diagnostics, found = Diagnostics(), {}
        with diagnostics.collect():
            document = read_document(root, LOCK_FILE)
            for name, versions in document.items():
                location = document.locations[name]
                if not isinstance(versions, dict) or list(versions) != [str(n + 1) for n in range(len(versions))]:
                    raise InvalidError(f"The versions of {name} do not count from 1.", location)
                found[name] = [
                    form for each in versions.values() if (form := TypeDefinition.parse(each, location, diagnostics))
                ]
                for form in found[name]:
                    references = {key for key, spec in form.all_properties.items() if spec.to}
                    if not set(form.keys) <= form.all_properties.keys() or references != form.targets.keys():
                        raise InvalidError(f"A version of {name} is incomplete.", form.at())
        for problem in diagnostics.errors:
            raise InvalidError(problem.message, problem.location or Location(LOCK_FILE), _RESTORE)
        return cls(found, behind)

    def record_definition(
        self, name: str, present: TypeDefinition, built: list[TypeDefinition], migrated_to: int
    ) -> list[TypeDefinition]:
        """The type's forms. Those that were `built` are fixed, as are those that a migration starts from.

        The newest of the others is rewritten. Where the file and the store disagree, the store is right.
        """
        forms = list(self.found.get(name, ()))
        if len(forms) < len(built) or not all(map(_same, forms, built)):
            if self.behind and forms:
                message = f"Production has {name}@{len(built)}, which this branch lacks."
                raise InvalidError(message, Location(LOCK_FILE), "Merge the mainline into it.")
            forms = list(built)
        if forms and not _same(forms[-1], present):
            forms = forms[: max(len(built), len(forms) - 1, migrated_to - 1)]
        self.settled[name] = forms if forms and _same(forms[-1], present) else [*forms, present]
        return self.settled[name]

    @property
    def changed_types(self) -> list[str]:
        """The types for which the file has to be written, each with its newest version."""
        return [
            f"{name}@{len(settled)}" if settled else name
            for name in {**self.settled, **self.found}
            for found, settled in [(self.found.get(name, []), self.settled.get(name, []))]
            if len(found) != len(settled) or not all(map(_same, found, settled))
        ]

    @property
    def text(self) -> str:
        document: dict[str, Any] = {
            name: {number: form.written for number, form in enumerate(self.settled[name], 1)}
            for name in sorted(self.settled)
        }
        return _HEADER + (as_yaml(document) if document else "")
