"""FORGE: files in, checked Iceberg datasets and business objects out.

The names in `__all__` are the whole public Python interface. They load on first use, because Dagster alone
takes longer to import than a build with nothing to do takes to run.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from forge_dagster.version import __version__

if TYPE_CHECKING:
    from forge_dagster.core.errors import ForgeError
    from forge_dagster.dagster.component import ForgeProjectComponent
    from forge_dagster.dagster.definitions import load_definitions
    from forge_dagster.dagster.resource import ForgeResource
    from forge_dagster.project import Project
    from forge_dagster.transforms.decorator import transform

__all__ = [
    "ForgeError",
    "ForgeProjectComponent",
    "ForgeResource",
    "Project",
    "__version__",
    "load_definitions",
    "transform",
]

_HOMES = {
    "ForgeError": "core.errors",
    "ForgeProjectComponent": "dagster.component",
    "ForgeResource": "dagster.resource",
    "Project": "project",
    "load_definitions": "dagster.definitions",
    "transform": "transforms.decorator",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
