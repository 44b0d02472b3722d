"""Reads from a Python file's syntax tree what its transforms depend on, without running anything."""

import ast
import copy
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from forge_dagster.core.digest import digest


class Import(NamedTuple):
    #: How many dots a relative import begins with, or 0.
    level: int
    #: A dotted name. Its last part may be a module or something inside one.
    name: str


def code_digest(tree: ast.Module) -> str:
    """Return a digest of the code that ignores comments, docstrings and layout."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return digest(ast.unparse(tree))


def without_other_transforms(tree: ast.Module, name: str, transforms: Collection[str]) -> ast.Module:
    """Return a file's code without the other transforms in it, except for those that the code refers to."""
    referred_to = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    others = set(transforms) - referred_to - {name}
    return ast.Module(
        [node for node in tree.body if not (isinstance(node, ast.FunctionDef) and node.name in others)], []
    )


def find_imports(tree: ast.Module) -> Iterator[Import]:
    """Yield all that the code imports, also inside functions and by `import_module` with a literal name."""
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                for alias in node.names:
                    yield Import(0, alias.name)
            case ast.ImportFrom():
                for alias in node.names:
                    yield Import(node.level, f"{node.module}.{alias.name}" if node.module else alias.name)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield Import(0, name)


def find_file_names(tree: ast.Module) -> Iterator[str]:
    """Yield the string literals that look like the name of a file, such as "rates.json"."""
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w /.-]{1,100}\.\w{1,9}", text):
                yield text


def named_parameters(function: ast.FunctionDef | None) -> frozenset[str] | None:
    """Return the parameters that a function reads as `parameters["x"]` or `parameters.get("x")`.

    None means that it may read any: it uses `parameters` in some other way too, or has another decorator.
    """
    if function is None or len(function.decorator_list) > 1:
        return None
    names, uses = [], 0
    for node in ast.walk(function):
        match node:
            case ast.Name(id="parameters"):
                uses += 1
            case (
                ast.Subscript(value=ast.Name(id="parameters"), slice=ast.Constant(value=str(name)))
                | ast.Call(
                    func=ast.Attribute(value=ast.Name(id="parameters"), attr="get"),
                    args=[ast.Constant(value=str(name)), *_],
                )
            ):
                names.append(name)
    return frozenset(names) if uses == len(names) else None
