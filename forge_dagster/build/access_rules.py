"""The part of a compiled project that decides what each role may see. It is cached, so that a read need not compile.

The rules follow from the project's files and from the columns of its tables. A cached copy counts only while both are
what it was compiled from. It holds no masks: those are worked out for each read, from these rules and the ledger.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from forge_dagster.core.caching import cached_property
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Location
from forge_dagster.core.project_files import read_cache, write_cache
from forge_dagster.core.tables import InferredSchema, States
from forge_dagster.lineage.graph import ColumnGraph
from forge_dagster.lineage.markings import Markings, reference_key_pairs
from forge_dagster.pipeline.manifest import Manifest
from forge_dagster.sql.column_lineage.edges import Column, Flow
from forge_dagster.sql.memo import code_version

if TYPE_CHECKING:
    from forge_dagster.lineage.project_lineage import ProjectLineage
    from forge_dagster.ontology.compiler.consumers import CompiledRole


class _Cached(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class RoleRights(_Cached):
    """What one role may read and decide. The spec `Role` explains the lists."""

    name: str
    objects: tuple[str, ...]
    markings: tuple[str, ...]
    decides: tuple[str, ...]
    actions: tuple[str, ...]
    #: The newest version that it may read, by the name of the type.
    versions: Mapping[str, int]
    #: Where `objects`, `decides` and `actions` are written.
    locations: Mapping[str, Location]

    @classmethod
    def of(cls, role: "CompiledRole") -> Self:
        spec = role.spec
        return cls(
            name=spec.role,
            objects=spec.objects,
            markings=spec.markings,
            decides=spec.decides,
            actions=spec.actions,
            versions=role.versions,
            locations={key: spec.at(key) for key in ("objects", "decides", "actions")},
        )


class AccessRules(_Cached):
    """A project's roles, and its markings with the lineage that they follow."""

    roles: Mapping[str, RoleRights]
    flows: list[Mapping[str, Flow]]
    marks: list[tuple[Column, str]]
    unmarks: list[tuple[Column, str]]
    #: Each reference property, with the key property of the type that it points to.
    references: list[tuple[Column, Column]]

    #: What the rules were compiled from: a digest of each file, one of the tables' states, and the inferred columns.
    files: Mapping[str, str]
    states_digest: str
    schemas: Mapping[str, InferredSchema]

    @classmethod
    def of(cls, lineage: "ProjectLineage", files: Mapping[str, str], states: States) -> "AccessRules":
        """Return the rules of a project that was compiled from these files, while its tables had these states."""
        return cls.model_construct(
            roles={name: RoleRights.of(role) for name, role in lineage.consumers.roles.items()},
            flows=lineage.flows,
            marks=lineage.marks,
            unmarks=lineage.unmarks,
            references=list(reference_key_pairs(lineage.recipes.values())),
            files=files,
            states_digest=_digest_of(states),
            schemas=lineage.schemas,
        )

    @cached_property
    def graph(self) -> ColumnGraph:
        return ColumnGraph.of(self.flows)

    @cached_property
    def masks_by_role(self) -> dict[object, Markings]:
        """A cache for the access policy, by role and state of the ledger. It is not saved."""
        return {}

    def save(self, path: Path) -> None:
        write_cache(path, {"code": code_version(), "rules": self.model_dump(mode="json")})

    @classmethod
    def load(cls, path: Path, root: Path, states: States) -> Self | None:
        """Return the cached rules, or None unless they hold for the project in `root` and the present states."""
        cached = read_cache(path)
        if not isinstance(cached, dict) or cached.get("code") != code_version():
            return None
        try:
            rules = cls.model_validate(cached.get("rules"))
        except ValidationError:
            return None
        is_for_this_data = rules.states_digest == _digest_of(states) or rules._foresaw_columns_of(states)
        return rules if is_for_this_data and Manifest({}, rules.files).is_current(root) else None

    def _foresaw_columns_of(self, states: States) -> bool:
        """Return whether the compiler was certain of all columns, and the tables have just those."""
        if not all(schema.complete and not schema.guessed for schema in self.schemas.values()):
            return False
        stored = ((states[table], schema) for table, schema in self.schemas.items() if table in states)
        return all(state.has_columns(schema.columns) for state, schema in stored)


def _digest_of(states: States) -> str:
    return digest(sorted(state.id for state in states.values()))
