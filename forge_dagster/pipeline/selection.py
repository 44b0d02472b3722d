"""Selectors: how the command line and `Project` name a set of datasets.

orders        that dataset
tag:finance   the datasets with that tag
+orders       also all that it is made from
orders+       also all that is made from it
"""

from collections.abc import Iterable

from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.table_names import find_dataset, find_name
from forge_dagster.core.wording import suggest
from forge_dagster.pipeline.manifest import Manifest

_TAG = "tag:"


def select(manifest: Manifest, selectors: Iterable[str] | None, exclude: Iterable[str] = ()) -> list[str]:
    """Return the nodes that any of the selectors names, in the order of building. None selects all.

    An excluded dataset is left out together with its helper. Raise for a name or tag that the project does not have.
    """
    chosen = set(manifest.nodes) if selectors is None else _matching(manifest, selectors)
    excluded = _matching(manifest, exclude)
    return [
        name for name, node in manifest.nodes.items() if name in chosen and excluded.isdisjoint((name, node.dataset))
    ]


def _matching(manifest: Manifest, selectors: Iterable[str]) -> set[str]:
    matching: set[str] = set()
    for selector in selectors:
        # A dataset's own name may hold a plus or a colon.
        if find_dataset(selector, manifest.nodes):
            matching.update(manifest.resolve_names([selector]))
            continue
        name = selector.removeprefix("+").removesuffix("+")
        named = _tagged(manifest, name.removeprefix(_TAG)) if name.startswith(_TAG) else manifest.resolve_names([name])
        matching.update(named)
        if selector.startswith("+"):
            matching |= _upstream(manifest, named)
        if selector.endswith("+"):
            matching |= _downstream(manifest, named)
    return matching


def _tagged(manifest: Manifest, tag: str) -> list[str]:
    if names := [name for name, node in manifest.nodes.items() if find_name(tag, node.tags)]:
        return names
    tags = sorted({each for node in manifest.nodes.values() for each in node.tags})
    hint = suggest(tag, tags) or "List it under tags in a dataset's NAME.yaml."
    raise InvalidError(f'No dataset has the tag "{tag}".', hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"tag": tag})


def _upstream(manifest: Manifest, names: Iterable[str]) -> set[str]:
    """Follow the inputs. Unlike `Manifest.with_upstream`, this leaves out what only an expectation refers to."""
    reached = set(names)
    read: set[str] = set()
    for node in reversed(list(manifest.nodes.values())):
        if node.name in reached or not read.isdisjoint(node.tables):
            reached.add(node.name)
            read.update(node.inputs)
    return reached


def _downstream(manifest: Manifest, names: Iterable[str]) -> set[str]:
    reached = set(names)
    written: set[str] = set()
    for node in manifest.nodes.values():
        if node.name in reached or not written.isdisjoint(node.inputs):
            reached.add(node.name)
            written.update(node.tables)
    return reached
