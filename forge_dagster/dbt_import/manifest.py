"""The parts of dbt's target/manifest.json that the import reads. They are the same from dbt 1.6 on."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.project_files import read_cache

_PROJECT_FILE = "dbt_project.yml"
_COMPILE_HINT = "Run dbt compile --full-refresh in the dbt project."
#: The lists of the manifest whose entries are reported.
_SECTIONS = (
    "sources",
    "nodes",
    "unit_tests",
    "functions",
    "exposures",
    "metrics",
    "semantic_models",
    "saved_queries",
)


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _default_for_null(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class Dependencies(_Part):
    nodes: list[str] = []
    macros: list[str] = []

    @field_validator("macros", mode="before")
    @classmethod
    def _without_unknown(cls, macros: list[str | None]) -> list[str]:
        """dbt lists null for a generic test that nothing defines."""
        return list(filter(None, macros))


class Constraint(_Part):
    type: str
    columns: list[str] = []
    expression: str = ""


class Column(_Part):
    name: str
    description: str = ""
    data_type: str = ""
    constraints: list[Constraint] = []


class GenericTest(_Part):
    name: str
    namespace: str = ""
    arguments: dict[str, Any] = Field({}, validation_alias=AliasChoices("kwargs"))


class Fixture(_Part):
    """The rows of one input of a unit test, or those that it expects."""

    input: str = ""
    format: str = "dict"
    rows: list[dict[str, Any]] | str = []


class Node(_Part):
    """A model, seed, source, snapshot, test or anything else. Each kind has only some of the fields."""

    unique_id: str
    resource_type: str
    name: str
    package_name: str = ""
    #: Relative to the folder of its kind, such as models/.
    path: str = ""
    #: Relative to its package.
    original_file_path: str = ""
    description: str = ""
    tags: list[str] = []
    config: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    columns: dict[str, Column] = {}
    constraints: list[Constraint] = []
    depends_on: Dependencies = Dependencies()
    version: str = ""

    database: str = ""
    schema_name: str = Field("", alias="schema")
    alias: str = ""
    #: Its table as compiled SQL names it.
    relation_name: str = ""

    language: str = "sql"
    raw_code: str = ""
    compiled_code: str | None = None
    #: The ephemeral models that dbt has put before its SQL.
    extra_ctes: list[dict[str, Any]] = []

    #: Of a seed: the folder of its package when it was compiled.
    root_path: str = ""

    source_name: str = ""
    identifier: str = ""
    loaded_at_field: str = ""
    freshness: dict[str, Any] = {}

    test_metadata: GenericTest | None = None
    attached_node: str = ""

    given: list[Fixture] = []
    expect: Fixture = Fixture()
    overrides: dict[str, Any] = {}

    @property
    def table(self) -> str:
        """The name of its table in the database, without the schema."""
        return self.identifier or self.alias or self.name

    @property
    def address(self) -> tuple[str, str, str]:
        return self.database.lower(), self.schema_name.lower(), self.table.lower()

    @property
    def materialized(self) -> str:
        return str(self.config.get("materialized", ""))


class Macro(_Part):
    unique_id: str
    name: str
    package_name: str
    macro_sql: str = ""
    depends_on: Dependencies = Dependencies()


class Manifest(_Part):
    #: The folder of the dbt project.
    folder: Path
    project_name: str
    adapter_type: str
    nodes: dict[str, Node]
    disabled: list[Node]
    macros: dict[str, Macro]
    #: Whether the last command is known to have had --full-refresh.
    is_full_refresh: bool

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the manifest of the dbt project in a folder. `path` may also be the file itself."""
        file = path if path.is_file() else path / "target" / "manifest.json"
        location = Location(str(file))
        if not file.is_file():
            hint = _COMPILE_HINT if (path / _PROJECT_FILE).is_file() else "Name the folder of dbt_project.yml."
            raise InvalidError(f"There is no {file}.", hint=hint, code=ErrorCode.NOT_FOUND)
        arguments = (read_cache(file.with_name("run_results.json")) or {}).get("args", {})
        try:
            content = json.loads(file.read_bytes())
            manifest = cls(
                folder=file.resolve().parents[1],
                project_name=content["metadata"]["project_name"],
                adapter_type=content["metadata"]["adapter_type"],
                nodes={key: node for section in _SECTIONS for key, node in (content.get(section) or {}).items()},
                disabled=[node for nodes in (content.get("disabled") or {}).values() for node in nodes],
                macros=content["macros"],
                is_full_refresh=bool(arguments.get("full_refresh")),
            )
        except (ValueError, ValidationError, KeyError, TypeError, AttributeError):
            message = "This is not a manifest of dbt 1.6 or later."
            raise InvalidError(message, location, _COMPILE_HINT, code=ErrorCode.UNREADABLE_FILE) from None
        if (models := manifest.of_kind("model")) and all(model.compiled_code is None for model in models):
            raise InvalidError("This manifest holds no compiled SQL.", location, _COMPILE_HINT)
        return manifest

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.resource_type in kinds]

    def parents(self, node: Node) -> list[Node]:
        return [self.nodes[key] for key in dict.fromkeys(node.depends_on.nodes) if key in self.nodes]

    def ancestors(self, node: Node) -> list[Node]:
        """Return the nodes that one is made from, directly or not."""
        found = {parent.unique_id: parent for parent in self.parents(node)}
        waiting = list(found.values())
        while waiting:
            new = [parent for parent in self.parents(waiting.pop()) if parent.unique_id not in found]
            found |= {parent.unique_id: parent for parent in new}
            waiting += new
        return list(found.values())

    def macros_called_by(self, caller: Node | Macro) -> list[Macro]:
        """Return the macros that something calls, directly or not."""
        keys = list(dict.fromkeys(caller.depends_on.macros))
        for key in keys:
            if key in self.macros:
                keys += [other for other in self.macros[key].depends_on.macros if other not in keys]
        return [self.macros[key] for key in keys if key in self.macros]

    def file_of(self, node: Node) -> Path | None:
        """Return the file that defines a node, if it is still there."""
        package = "" if node.package_name == self.project_name else f"dbt_packages/{node.package_name}"
        folders = [self.folder / package, *([Path(node.root_path)] if node.root_path else [])]
        files = (folder / node.original_file_path.replace("\\", "/") for folder in folders)
        return next((file for file in files if file.is_file()), None)

    @cached_property
    def main_database(self) -> str:
        """The database that most tables are built in. dbt-duckdb may attach others."""
        databases = Counter(node.database for node in self.of_kind("model", "seed", "snapshot"))
        return max(databases, key=databases.__getitem__, default="")

    @cached_property
    def computed_variables(self) -> dict[str, str]:
        """The variables whose values are Jinja, with that Jinja. The manifest lacks them."""
        found: dict[str, str] = {}
        for file in [*self.folder.glob(f"dbt_packages/*/{_PROJECT_FILE}"), self.folder / _PROJECT_FILE]:
            with suppress(OSError, YAMLError):
                variables = (YAML(typ="safe").load(file) or {}).get("vars") or {}
                by_package = (each for each in variables.values() if isinstance(each, dict))
                for scope in (variables, *by_package):
                    found |= {name: value for name, value in scope.items() if isinstance(value, str) and "{{" in value}
        return found

    def seed_for(self, source: Node) -> Node | None:
        """Return the seed that fills a source's table, as in demos and in the tests of packages."""
        return self._seeds_by_address.get(source.address)

    @cached_property
    def _seeds_by_address(self) -> dict[tuple[str, str, str], Node]:
        return {seed.address: seed for seed in self.of_kind("seed")}
