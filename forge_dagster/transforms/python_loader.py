"""Imports a project's Python files, and keeps them apart from other projects and from earlier loads."""

import ast
import copy
import importlib
import importlib.util
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from forge_dagster.core.digest import digest, file_digest
from forge_dagster.core.errors import ForgeError, InvalidError, Location, SafeTextError
from forge_dagster.core.interrupts import is_interrupt
from forge_dagster.store.warehouse.disk import LazyTempFolder
from forge_dagster.transforms.decorator import TransformDeclaration, declaration_of

_IMPORTING = threading.RLock()
_OWN_PACKAGE = __name__.partition(".")[0]
_INSTALLED = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(os.__file__).parent))
_opened: list[set[str]] = []


@cache
def _notice_opened_files() -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if _opened and event == "open" and not isinstance(args[0], int):
            _opened[-1].add(str(Path(os.fsdecode(args[0])).absolute()))

    sys.addaudithook(audit)


@dataclass(frozen=True)
class PythonTransform:
    """`modules` holds a digest of the code of each project file that the function may run."""

    function: Callable[..., Any]
    declaration: TransformDeclaration
    location: Location
    modules: dict[str, str]
    parameters: frozenset[str] | None
    code: "ProjectCode"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine gets the files that it may run, and loads them as this one did."""
        files = tuple((file, self.code.read(file)) for file in self.modules)
        return _loaded, (files, self.location.file, self.function.__name__, tuple(self.modules.items()))


@lru_cache(maxsize=64)
def _loaded(
    files: tuple[tuple[str, bytes], ...], file: str, name: str, modules: tuple[tuple[str, str], ...]
) -> PythonTransform:
    folder = LazyTempFolder()
    for path, content in files:
        (folder.path / path).parent.mkdir(parents=True, exist_ok=True)
        (folder.path / path).write_bytes(content)
    code = ProjectCode(folder.path, folder.path / ".none", folder)
    for each in code.transforms(file):
        if each.function.__name__ == name and each.modules == dict(modules):
            return each
    raise ForgeError(f"The code of {name} changed during the build.", Location(file), "Build again.")


class ProjectCode:
    """The Python modules of one project, as they were when it was loaded.

    A module is importable from beside the importing transform, from transforms/ and from the project's root.
    Where that is a commit's copy of the `working` folder, nothing is imported from the latter.
    """

    def __init__(self, root: Path, working: Path, owner: LazyTempFolder | None = None) -> None:
        """`owner` is kept for as long as the code, if the root goes with it."""
        self._root, self._working, self._owner = root, working, owner
        self._modules: dict[str, dict[str, ModuleType]] = {}
        self._trees: dict[Path, ast.Module] = {}
        self._data: set[Path] = set()

    @property
    def files(self) -> list[str]:
        return [self._relative(path) for path in (*self._trees, *self._data)]

    def read(self, file: str) -> bytes:
        return (self._root / file).read_bytes()

    def transforms(self, file: str) -> list[PythonTransform]:
        path = self._root / file
        tree = self._tree(path)
        _notice_opened_files()
        with self.running(file, InvalidError):
            opened: set[str] = set()
            _opened.append(opened)
            try:
                module = self._import(path)
            finally:
                _opened.pop()
        used = self._used(path, opened)
        found = []
        for function in dict.fromkeys(value for value in vars(module).values() if declaration_of(value)):
            declaration = declaration_of(function)
            if declaration is None or function.__module__ != module.__name__:
                home = getattr(self._modules[file].get(function.__module__), "__file__", None) or ""
                if not Path(home).is_relative_to(self._root / "transforms"):
                    message = f"The transform {function.__name__} is only imported here, so it would not be built."
                    raise InvalidError(message, Location(file, 1), "Define it in a file under transforms/.")
                continue
            node = next((n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name == function.__name__), None)
            own = _without_other_transforms(tree, function.__name__, module)
            modules = {**used, file: _code_digest(own)}
            location = Location(file, node.lineno if node else 1)
            found.append(PythonTransform(function, declaration, location, modules, _parameters_read(node), self))
        return found

    def _used(self, path: Path, opened: set[str]) -> dict[str, str]:
        """A digest of each other project file that this one imports, or that was read while it was imported."""
        loaded = (getattr(module, "__file__", None) or "" for module in self._modules[self._relative(path)].values())
        names = {os.path.normpath(name) for name in (*opened, *loaded)}
        files = {Path(name) for name in names if _is_in(self._root, name)}
        for stray in sorted(Path(name) for name in names if _is_in(self._working, name) and Path(name) not in files):
            if stray.suffix == ".py" or (self._root / stray.relative_to(self._working)).is_file():
                message = f"It reads {stray.relative_to(self._working)} from the working folder, not from its commit."
                raise InvalidError(message, Location(self._relative(path)), "Find the file by way of __file__.")
        code = {file for file in files if file.suffix == ".py" and file != path} | set(self._imported(path))
        data = {file for file in files if file.suffix != ".py" and file.is_file()}
        data |= {file for module in (path, *code) for file in self._named_in(module)}
        self._data |= data
        digests = {file: _code_digest(self._tree(file)) for file in code} | {
            file: file_digest(file)[:20] for file in data
        }
        return {self._relative(file): value for file, value in sorted(digests.items())}

    def _named_in(self, module: Path) -> Iterator[Path]:
        """The data files under transforms/ whose names a module holds. Its functions may read them."""
        texts = (node.value for node in ast.walk(self._tree(module)) if isinstance(node, ast.Constant))
        for name in (
            text for text in texts if isinstance(text, str) and re.fullmatch(r"[\w /.-]{1,100}\.\w{1,9}", text)
        ):
            for file in (Path(os.path.normpath(folder / name)) for folder in self._folders(module)):
                if file.is_relative_to(self._root / "transforms") and file.suffix != ".py" and file.is_file():
                    yield file

    @contextmanager
    def running(self, file: str, failure: type[ForgeError] = ForgeError) -> Iterator[None]:
        """Run code of this file: its imports work, it prints to standard error, and its exceptions get a place."""
        folders = self._folders(self._root / file)
        own = self._modules.setdefault(file, {})
        visible = [each for each in sys.path if not self._hides(each)]
        # A relative path must mean the commit's file too.
        within = nullcontext() if self._root == self._working else chdir(self._root)
        with _IMPORTING, redirect_stdout(sys.stderr), within:
            # Bytecode is reused by size and whole seconds, so a quick edit could run the old code.
            path, bytecode, sys.dont_write_bytecode = sys.path[:], sys.dont_write_bytecode, True
            shadowed = self._evict()
            sys.path[:] = [*map(str, folders), *visible]
            sys.modules.update(own)
            importlib.invalidate_caches()
            try:
                yield
            except BaseException as error:
                if is_interrupt(error):
                    raise
                raise self._placed(error, file, failure) from error
            finally:
                own.update(self._evict())
                sys.modules.update(shadowed)
                sys.path[:], sys.dont_write_bytecode = path, bytecode

    def _hides(self, entry: str) -> bool:
        """Whether an entry of `sys.path` would let a commit's code import the working tree's."""
        return self._root != self._working and _is_in(self._working, f"{Path(entry).resolve()}{os.sep}")

    def _import(self, path: Path) -> ModuleType:
        name = ".".join(path.relative_to(self._root).with_suffix("").parts)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(self._tree(path), path, "exec"), vars(module))
        return module

    def _evict(self) -> dict[str, ModuleType]:
        """Take the modules that were imported from the project out of `sys.modules`."""
        names = [
            name for name in list(sys.modules) if name.partition(".")[0] != "__main__" and self._is_own(_origin(name))
        ]
        return {name: sys.modules.pop(name) for name in names}

    def _is_own(self, path: str) -> bool:
        return _is_in(self._root, path) or _is_in(self._working, path)

    def _placed(self, error: BaseException, file: str, failure: type[ForgeError]) -> ForgeError:
        location = Location(file)
        for frame in traceback.extract_tb(error.__traceback__):
            if Path(frame.filename) in self._trees:
                location = Location(self._relative(Path(frame.filename)), frame.lineno)
        if isinstance(error, ForgeError):
            first = error.problems[0]
            placed = failure(first.message, first.location or location, first.hint)
            placed.redacted = "" if isinstance(error, SafeTextError) else f"{type(error).__name__}."
            return placed
        hint = "Install it in FORGE's environment, or mend the name." if isinstance(error, ModuleNotFoundError) else ""
        if "replacement scan" in str(error):
            hint = 'An input has a connection of its own. Run SQL on it as orders.query("o", "SELECT ... FROM o").'
        message = ": ".join(filter(None, [type(error).__name__, str(error).rstrip(".")]))
        placed = failure(f"{message}.", location, hint)
        placed.redacted = f"{type(error).__name__}."
        return placed

    def _folders(self, path: Path) -> list[Path]:
        return list(dict.fromkeys([path.parent, self._root / "transforms", self._root]))

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _tree(self, path: Path) -> ast.Module:
        if path not in self._trees:
            try:
                self._trees[path] = ast.parse(path.read_bytes(), path)
            except (SyntaxError, ValueError, OSError) as error:
                location = Location(self._relative(path), getattr(error, "lineno", None))
                raise InvalidError(f"This is not valid Python: {getattr(error, 'msg', error)}.", location) from None
        return self._trees[path]

    def _imported(self, start: Path) -> list[Path]:
        """The project files that a file imports, at any depth, also from inside functions."""
        found = [start]
        for path in found:
            for level, name in _imports(self._tree(path)):
                parts = name.split(".")
                if parts[0] == _OWN_PACKAGE:
                    continue
                for folder in [path.parents[level - 1]] if level else self._folders(start):
                    for depth in range(1, len(parts) + 1):
                        base = folder.joinpath(*parts[:depth])
                        files = (base.with_name(base.name + ".py"), base / "__init__.py")
                        inside = (file for file in files if file.is_relative_to(self._root) and file.is_file())
                        found += [file for file in inside if file not in found]
        return found[1:]


def _is_in(folder: Path, path: str) -> bool:
    """An environment inside the folder is no part of the project."""
    foreign = path.startswith(_INSTALLED) or "site-packages" in path or "__pycache__" in path
    return path.startswith(f"{folder}{os.sep}") and not foreign


def _origin(name: str) -> str:
    """The file or folder of an imported module."""
    known = getattr(sys.modules.get(name), "__dict__", {})
    try:
        return str(known.get("__file__") or next(iter(known.get("__path__") or ()), ""))
    except (KeyError, TypeError):
        return ""


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from ((0, alias.name) for alias in node.names)
            case ast.ImportFrom():
                yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield 0, name


def _without_other_transforms(tree: ast.Module, name: str, module: ModuleType) -> ast.Module:
    """A file's other transforms count only if its code refers to them."""
    used = {name} | {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    others = {key for key, value in vars(module).items() if declaration_of(value)} - used
    return ast.Module([n for n in tree.body if not (isinstance(n, ast.FunctionDef) and n.name in others)], [])


def _code_digest(tree: ast.Module) -> str:
    """Blind to comments, docstrings and layout."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return digest(ast.unparse(tree))


def _parameters_read(function: ast.FunctionDef | None) -> frozenset[str] | None:
    """The parameters that a function names literally, or None if it may read any."""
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
