"""The files of a client package, and how they get into a folder."""

import ast
import keyword
import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path

from forge_dagster.api.client import runtime
from forge_dagster.api.client.methods import ClientModule
from forge_dagster.api.client.models import Models
from forge_dagster.api.client.source import bracketed, docstring, separated, string
from forge_dagster.api.surface import Surface
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.services.session import open_session

#: The first line of each module. A later FORGE knows its own files by it, so it never changes.
HEADER = "# Written by forge client python. Changes are lost when that runs again.\n"
#: What the package offers of its runtime, besides the errors. The rest is in `PACKAGE.runtime`.
_EXPORTS = ("ActionResult", "Filter", "Geometry", "ObjectSet", "count")
#: The names that generated code may use, by the module that they are imported from.
_STANDARD_NAMES = {
    "collections.abc": ("Iterator",),
    "dataclasses": ("dataclass",),
    "decimal": ("Decimal",),
    "typing": ("Annotated", "Any", "Literal", "Unpack"),
    "uuid": ("UUID",),
}


def write_package(workspace: Workspace, role: str | None, folder: Path) -> Surface:
    """Write a client for all that a role can use, and return what that is."""
    if not folder.name.isidentifier() or keyword.iskeyword(folder.name):
        hint = "Use letters, digits and _ in the folder's name, as in acme_client."
        raise InvalidError(f'Python cannot import a package called "{folder.name}".', hint=hint)
    with open_session(workspace, role) as session:
        surface = Surface.of(session)
        if not (session.tables.published or surface.queries):
            hint = "Run forge build. A client is made from the object types and named queries that are built."
            raise ForgeError("No object type has been built.", hint=hint, code=ErrorCode.NOT_BUILT)
    modules = package_modules(surface)
    _require_own_folder(folder, modules)
    for name, source in modules.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(HEADER + source, encoding="utf-8", newline="\n")
    (folder / "py.typed").touch()
    return surface


def _require_own_folder(folder: Path, modules: Iterable[str]) -> None:
    """Raise unless the folder is missing, empty or an earlier client. Files that were added to that one stay."""
    hint = "Choose another --output, or remove it."
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not _is_own(folder / "__init__.py")):
        raise InvalidError(f"{folder} exists, and forge client has not written it.", hint=hint)
    for path in (folder / name for name in modules):
        if path.exists() and not _is_own(path):
            raise InvalidError(f"{path} exists, and forge client has not written it.", hint=hint)


def _is_own(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(HEADER.strip().encode())


def package_modules(surface: Surface) -> dict[str, str]:
    """Return the source of each module, by its path in the package."""
    exports = [name for name in runtime.__all__ if name in _EXPORTS or name.endswith("Error")]
    models = Models(surface, taken=[*exports, "Client", "client"])
    # This comes first, since it adds the enums of parameters to the models.
    client = ClientModule(surface, models).lines()
    copied = (file for file in resources.files(runtime).iterdir() if file.name.endswith(".py"))
    return {
        "__init__.py": _init_module(surface, {"client": ["Client"], "models": models.names, "runtime": exports}),
        "client.py": _module("The client, with the project's links, actions and named queries.", client),
        "models.py": _module("The objects, the properties of links, and the rows of queries.", models.lines()),
        **{f"runtime/{file.name}": file.read_text(encoding="utf-8") for file in copied},
    }


def _init_module(surface: Surface, names_by_module: Mapping[str, list[str]]) -> str:
    about = docstring(f"A client for the API of {surface.project}. It needs Python 3.11, and nothing else.", depth=0)
    imports = []
    for module, names in names_by_module.items():
        ordered = sorted(names, key=lambda name: _sort_key(name, name.lower()))
        lines = bracketed(f"from .{module} import (", ordered, ")", depth=0) if names else []
        imports += [f"from .{module} import {', '.join(ordered)}"] if len(lines) == 1 else lines
    everything = sorted((name for names in names_by_module.values() for name in names), key=lambda n: _sort_key(n, n))
    listed = bracketed("__all__ = [", list(map(string, everything)), "]", depth=0)
    return "\n".join([*separated([about, imports, listed], 1), ""])


def _sort_key(name: str, spelling: str) -> tuple[bool, bool, str]:
    """Sort as isort does: constants, classes and then functions, and numbers by their value."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(9), spelling)
    return not (name.isupper() and len(name) > 1), not name[0].isupper(), padded


def _module(description: str, body: list[str]) -> str:
    """Return a module with the imports that its body needs."""
    used = {node.id for node in ast.walk(ast.parse("\n".join(body))) if isinstance(node, ast.Name)}
    standard = ["import datetime as dt"] if "dt" in used else []
    for module, names in _STANDARD_NAMES.items():
        if needed := [name for name in names if name in used]:
            standard.append(f"from {module} import {', '.join(needed)}")
    siblings = [name for name in ("models", "runtime") if name in used]
    own = [f"from . import {', '.join(siblings)}"] if siblings else []
    head = separated([docstring(description, depth=0), ["from __future__ import annotations"], standard, own], 1)
    starts_with_class = bool(body) and body[0].startswith(("@", "class "))
    return "\n".join([*separated([head, body], 2 if starts_with_class else 1), ""])
