"""Reads the settings that every command needs first: where the store and landing files lie, and the mainline.

Parsing forge.yaml would double the cost of a build with nothing to do, so it is searched as text first. Mistakes in
other settings keep nobody from reading the store.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from forge_dagster.config.text import read_text
from forge_dagster.core.errors import Diagnostics, InvalidError
from forge_dagster.core.project_files import CONFIG_FILE

if TYPE_CHECKING:
    from forge_dagster.config.spec import Spec
    from forge_dagster.config.storage_settings import StorageSettings

Part = TypeVar("Part", bound="Spec")

#: A line such as `mainline: develop`, whose value is certainly text and a valid name. Other spellings are parsed.
_PLAIN_MAINLINE = re.compile(
    r"""^mainline: +(?P<quote>["']?)(?!(?i:true|false|null|head)\b|origin/|refs/|\S*\.lock\b)"""
    r"""(?P<name>[A-Za-z]\w*([./-]\w+)*)(?P=quote)( +#.*| *)$""",
    re.MULTILINE,
)


def read_storage_settings(root: Path) -> "StorageSettings | None":
    """Return where the store and landing files are, or None if everything is in the project's folder."""
    if not _count_keys(_config_text(root), "store|landing|s3"):
        return None
    from forge_dagster.config.storage_settings import StorageSettings

    return _parse(root, StorageSettings)


def read_mainline(root: Path) -> str | None:
    """Return the setting `mainline`, or None if forge.yaml has none."""
    text = _config_text(root)
    count = _count_keys(text, "mainline")
    if count == 0:
        return None
    if count == 1 and (plain := _PLAIN_MAINLINE.search(text)):
        return plain["name"]
    from forge_dagster.config.settings import MainlineSetting

    return _parse(root, MainlineSetting).mainline


def _config_text(root: Path) -> str:
    try:
        return read_text(root, CONFIG_FILE)
    except InvalidError:
        return ""


def _count_keys(text: str, pattern: str) -> int:
    """Count what looks like a key that matches the pattern, at any depth."""
    return len(re.findall(rf"""(?m)(^|[{{,])\s*["']?({pattern})["']?\s*:""", text))


def _parse(root: Path, part: type[Part]) -> Part:
    """Validate only the keys that this part of forge.yaml has."""
    from forge_dagster.config.yaml import read_document

    document, diagnostics = read_document(root, CONFIG_FILE), Diagnostics()
    for key in document.keys() - part.model_fields.keys():
        del document[key]
    parsed = part.parse(document, document.location, diagnostics)
    diagnostics.raise_if_errors()
    assert parsed is not None
    return parsed
