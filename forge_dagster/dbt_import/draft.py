"""The files of an imported project, before they are written."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import LiteralScalarString

from forge_dagster.dbt_import.manifest import Node

#: The keys of NAME.yaml in the order in which they are written, and those of them that hold a list.
_KEYS = ("description", "tags", "view", "key", "read", "columns", "descriptions", "expect", "tests")
_LISTS = ("expect", "tests")
#: A list or mapping that is shorter than this is written on one line.
_MAX_FLOW_LENGTH = 90


class Part(NamedTuple):
    """What is left out if FORGE finds fault with some lines: a node, or only one aspect of it, such as its contract."""

    node: str
    aspect: str = ""


class Setting(NamedTuple):
    key: str
    #: For a key that holds a list, one entry of it.
    value: Any
    part: Part


@dataclass
class Dataset:
    """A transform, a lookup table or a source."""

    node: Node
    name: str
    #: Relative to transforms/.
    folder: PurePosixPath
    #: The content of its own files, by their extensions.
    files: dict[str, bytes] = field(default_factory=dict)
    settings: list[Setting] = field(default_factory=list)
    #: For a source, its entry in forge.yaml.
    source: dict[str, Any] | None = None
    #: For a source in a database, the environment variable with the URL.
    url_variable: str | None = None
    #: For a source of dbt-duckdb, its query.
    duckdb_query: str | None = None
    #: For a source of files, those that the import writes, by their paths in the project.
    landing_files: dict[str, bytes] = field(default_factory=dict)

    def add(self, key: str, value: Any, part: Part | None = None) -> None:
        """Add a setting, unless it is empty. Of a key that holds no list, the first value counts."""
        if value and (key in _LISTS or all(setting.key != key for setting in self.settings)):
            self.settings.append(Setting(key, value, part or Part(self.node.unique_id)))

    def document(self, node: Node) -> None:
        """Add the descriptions and the tags of a node."""
        self.add("description", node.description.strip())
        self.add("tags", list(dict.fromkeys(node.tags)))
        described = (column for column in node.columns.values() if column.description.strip())
        self.add("descriptions", {column.name.strip('"`'): column.description.strip() for column in described})

    def yaml_lines(self) -> Iterator[tuple[str, Part]]:
        """Yield each line of its NAME.yaml, with the part that it comes from."""
        last_key = None
        for key, value, part in sorted(self.settings, key=lambda setting: _KEYS.index(setting.key)):
            if key in _LISTS:
                value = CommentedSeq([CommentedMap((name, _styled(item)) for name, item in value.items())])
            lines = dump_yaml({key: value}).split("\n")[:-1]
            yield from ((line, part) for line in lines[key == last_key :])
            last_key = key


class _Representer(RoundTripRepresenter):
    def represent_decimal(self, value: Decimal) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:float", format(value, "f"))


_Representer.add_representer(Decimal, _Representer.represent_decimal)


def dump_yaml(document: dict[str, Any]) -> str:
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.width = 120
    yaml.indent(sequence=4, offset=2)
    out = io.StringIO()
    yaml.dump({key: _styled(value) for key, value in document.items()}, out)
    return out.getvalue()


def _styled(value: Any, is_in_flow: bool = False) -> Any:
    """Return a value that is written as the manual writes it: short collections on one line, long texts as blocks."""
    if isinstance(value, str) and "\n" in value and not is_in_flow and value.replace("\n", "").isprintable():
        return LiteralScalarString(value)
    if type(value) not in (dict, list):
        return value
    is_flow = is_in_flow or len(str(value)) < _MAX_FLOW_LENGTH
    styled: Any
    if isinstance(value, dict):
        styled = CommentedMap((key, _styled(item, is_flow)) for key, item in value.items())
    else:
        styled = CommentedSeq(_styled(item, is_flow) for item in value)
    if is_flow:
        styled.fa.set_flow_style()
    return styled
