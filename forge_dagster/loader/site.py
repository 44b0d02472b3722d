"""Reads the settings that every command needs first: where the store and landing files lie, and the mainline.

Parsing forge.yaml would double the cost of a build with nothing to do, so it is searched as text first. Mistakes in
other settings keep nobody from reading the store.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from forge_dagster.errors import Findings, InvalidError
from forge_dagster.loader.text import read_text
from forge_dagster.plan.files import CONFIG

if TYPE_CHECKING:
    from forge_dagster.specs.base import Spec
    from forge_dagster.specs.site import Site

Part = TypeVar("Part", bound="Spec")

#: A line such as `mainline: develop`, whose value is certainly text and a valid name. Other spellings are parsed.
_PLAIN_MAINLINE = re.compile(
    r"""^mainline: +(?P<quote>["']?)(?!(?i:true|false|null|head)\b|origin/|refs/|\S*\.lock\b)"""
    r"""(?P<name>[A-Za-z]\w*([./-]\w+)*)(?P=quote)( +#.*| *)$""",
    re.MULTILINE,
)


def read_site(root: Path) -> "Site | None":
    """None where all is in the project's folder."""
    if not _count_keys(_config_text(root), "store|landing|s3"):
        return None
    from forge_dagster.specs.site import Site

    return _parse(root, Site)


def read_mainline(root: Path) -> str | None:
    """The setting `mainline`, or None if forge.yaml has none."""
    text = _config_text(root)
    count = _count_keys(text, "mainline")
    if count == 0:
        return None
    if count == 1 and (plain := _PLAIN_MAINLINE.search(text)):
        return plain["name"]
    from forge_dagster.specs.config import MainlineSetting

    return _parse(root, MainlineSetting).mainline


def _config_text(root: Path) -> str:
    try:
        return read_text(root, CONFIG)
    except InvalidError:
        return ""


def _count_keys(text: str, pattern: str) -> int:
    """How often something that looks like such a key occurs, at any depth."""
    return len(re.findall(rf"""(?m)(^|[{{,])\s*["']?({pattern})["']?\s*:""", text))


def _parse(root: Path, part: type[Part]) -> Part:
    """Validate only the keys that this part of forge.yaml has."""
    from forge_dagster.loader.yaml import read_document

    document, findings = read_document(root, CONFIG), Findings()
    for key in document.keys() - part.model_fields.keys():
        del document[key]
    parsed = part.parse(document, document.place, findings)
    findings.raise_errors()
    assert parsed is not None
    return parsed
