"""Reads where a project's store and landing files lie, which every command needs first."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from forge_dagster.errors import Findings, InvalidError
from forge_dagster.loader.text import read_text
from forge_dagster.plan.files import CONFIG

if TYPE_CHECKING:
    from forge_dagster.specs.site import Site


def read_site(root: Path) -> "Site | None":
    """None where all is in the project's folder. Other mistakes in forge.yaml keep nobody from reading the store."""
    try:
        text = read_text(root, CONFIG)
    except InvalidError:
        return None
    # Parsing would double the cost of a build with nothing to do.
    if not re.search(r"""(?m)(^|[{,])\s*["']?(store|landing|s3)["']?\s*:""", text):
        return None
    from forge_dagster.loader.yaml import read_document
    from forge_dagster.specs.site import Site

    document, findings = read_document(root, CONFIG), Findings()
    for key in document.keys() - Site.model_fields.keys():
        del document[key]
    site = Site.parse(document, document.place, findings)
    findings.raise_errors()
    return site
