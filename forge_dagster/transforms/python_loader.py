"""Imports a project's Python files, and finds their transforms and all project files that those depend on.

One process may load several projects, or one project before and after an edit. So a project's modules are in
`sys.modules` only while its code runs, and each file of transforms has its own copies of them.
"""

import ast
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from forge_dagster.core.digest import file_digest
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Location, SafeTextError
from forge_dagster.core.interrupts import is_interrupt
from forge_dagster.core.wording import suggest
from forge_dagster.store.warehouse.disk import LazyTempFolder
from forge_dagster.transforms.decorator import TransformDeclaration, declaration_of
from forge_dagster.transforms.python_fingerprint import (
    code_digest,
    find_file_names,
    find_imports,
    named_parameters,
    without_other_transforms,
)

#: Held while a project's code runs, since that changes `sys.path` and `sys.modules` for the whole process.
_IMPORT_LOCK = threading.RLock()
_OWN_PACKAGE = __name__.partition(".")[0]
#: FORGE and the standard library are never part of a project, even if they lie in its folder.
_INSTALLED_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(os.__file__).parent))
#: One set for each `_record_opened_files` that is in progress.
_recordings: list[set[str]] = []


@dataclass(frozen=True)
class PythonTransform:
    """A function with `@transform`, as it was loaded from its file."""

    function: Callable[..., Any]
    declaration: TransformDeclaration
    location: Location
    #: A digest of each project file that the function may run or read, including its own.
    file_digests: dict[str, str]
    #: The parameters that the function reads, or None if it may read any.
    named_parameters: frozenset[str] | None
    code: "ProjectCode"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as the content of its files, so that a Spark task can load it in the same way."""
        contents = tuple((file, self.code.read(file)) for file in self.file_digests)
        return _unpickle, (contents, self.location.file, self.function.__name__, tuple(self.file_digests.items()))


@lru_cache(maxsize=64)
def _unpickle(
    contents: tuple[tuple[str, bytes], ...], file: str, name: str, file_digests: tuple[tuple[str, str], ...]
) -> PythonTransform:
    folder = LazyTempFolder()
    for path, content in contents:
        (folder.path / path).parent.mkdir(parents=True, exist_ok=True)
        (folder.path / path).write_bytes(content)
    code = ProjectCode(folder.path, working_folder=folder.path / ".none", temp_folder=folder)
    for transform in code.transforms(file):
        if transform.function.__name__ == name and transform.file_digests == dict(file_digests):
            return transform
    raise ForgeError(f"The code of {name} changed during the build.", Location(file), "Build again.")


class ProjectCode:
    """The Python modules of one project, as they were when it was loaded.

    A module can be imported from beside the importing transform, from transforms/ and from the project's root.
    """

    def __init__(self, root: Path, working_folder: Path, temp_folder: LazyTempFolder | None = None) -> None:
        """Load from `root`. If that is a commit's copy of the `working_folder`, nothing is taken from the latter.

        If the root is a `temp_folder`, this object keeps it from being deleted.
        """
        self._root = root
        self._working_folder = working_folder
        self._temp_folder = temp_folder
        #: For each file of transforms, the project's modules that it has imported, by their names.
        self._modules: dict[str, dict[str, ModuleType]] = {}
        self._trees: dict[Path, ast.Module] = {}
        self._data_files: set[Path] = set()

    @property
    def files(self) -> list[str]:
        """All files that the transforms loaded so far depend on."""
        return [self._relative(path) for path in (*self._trees, *self._data_files)]

    def read(self, file: str) -> bytes:
        return (self._root / file).read_bytes()

    def transforms(self, file: str) -> list[PythonTransform]:
        """Import a file, and return the transforms that it defines."""
        path = self._root / file
        tree = self._parse(path)
        with self.running(file, InvalidError), _record_opened_files() as opened:
            module = self._import(path)
        dependencies = self._dependency_digests(path, opened)
        functions = {name: value for name, value in vars(module).items() if declaration_of(value)}
        transforms = []
        for function in dict.fromkeys(functions.values()):
            if function.__module__ != module.__name__:
                self._require_defined_under_transforms(function, file)
                continue
            declaration, name = declaration_of(function), function.__name__
            assert declaration is not None
            node = next((node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name), None)
            digests = {**dependencies, file: code_digest(without_other_transforms(tree, name, functions))}
            location = Location(file, node.lineno if node else 1)
            transforms.append(PythonTransform(function, declaration, location, digests, named_parameters(node), self))
        return transforms

    @contextmanager
    def running_function(self, reference: str, location: Location) -> Iterator[Any]:
        """Import `module:name`, which is declared at a location, and yield it. The block is as in `running`."""
        module_name, _, name = reference.partition(":")
        files = list(self._module_files(self._root, module_name))
        with self.running(self._relative(files[-1]) if files else location.file):
            # Errors are located in the files that have been parsed.
            for file in [*files, *(self._imported_files(files[-1]) if files else ())]:
                self._parse(file)
            if not files and importlib.util.find_spec(module_name.partition(".")[0]) is None:
                message = f"There is no file {module_name.replace('.', '/')}.py, and no such module is installed."
                raise SafeTextError(message, location, code=ErrorCode.UNKNOWN_NAME)
            module = importlib.import_module(module_name)
            if not hasattr(module, name):
                hint = suggest(name, (each for each in vars(module) if not each.startswith("_")))
                raise SafeTextError(f'{module_name} has no "{name}".', location, hint, code=ErrorCode.UNKNOWN_NAME)
            yield getattr(module, name)

    def _import(self, path: Path) -> ModuleType:
        """Run a file as a module. It is compiled from the tree that is digested, so both are of the same content."""
        name = ".".join(path.relative_to(self._root).with_suffix("").parts)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(self._parse(path), path, "exec"), vars(module))
        return module

    def _require_defined_under_transforms(self, function: Callable[..., Any], importing_file: str) -> None:
        defining_file = getattr(self._modules[importing_file].get(function.__module__), "__file__", None) or ""
        if not Path(defining_file).is_relative_to(self._root / "transforms"):
            message = f"The transform {function.__name__} is only imported here, so it would not be built."
            raise InvalidError(message, Location(importing_file, 1), "Define it in a file under transforms/.")

    # What a file depends on

    def _dependency_digests(self, path: Path, opened: set[str]) -> dict[str, str]:
        """Return a digest of each other project file that a file imports or names, or that it `opened` on import."""
        modules = self._modules[self._relative(path)].values()
        loaded = (getattr(module, "__file__", None) or "" for module in modules)
        touched = {os.path.normpath(name) for name in (*opened, *loaded)}
        in_project = {Path(name) for name in touched if _is_inside(self._root, name)}
        in_working_folder = {Path(name) for name in touched if _is_inside(self._working_folder, name)}
        self._refuse_uncommitted_files(path, in_working_folder - in_project)

        code_files = {file for file in in_project if file.suffix == ".py" and file != path}
        code_files.update(self._imported_files(path))
        data_files = {file for file in in_project if file.suffix != ".py" and file.is_file()}
        for module in (path, *code_files):
            data_files.update(self._named_data_files(module))
        self._data_files |= data_files
        digests = {file: code_digest(self._parse(file)) for file in code_files}
        digests |= {file: file_digest(file)[:20] for file in data_files}
        return {self._relative(file): value for file, value in sorted(digests.items())}

    def _refuse_uncommitted_files(self, path: Path, files: set[Path]) -> None:
        """Raise if a commit's code has read code from the working folder, or a file that the commit has too."""
        for file in sorted(files):
            relative = file.relative_to(self._working_folder)
            if file.suffix == ".py" or (self._root / relative).is_file():
                message = f"It reads {relative} from the working folder, not from its commit."
                raise InvalidError(message, Location(self._relative(path)), "Find the file by way of __file__.")

    def _imported_files(self, start: Path) -> list[Path]:
        """Return the project files that a file may import, directly or through others."""
        queue = [start]
        for path in queue:
            for level, name in find_imports(self._parse(path)):
                if name.partition(".")[0] == _OWN_PACKAGE:
                    continue
                folders = [path.parents[level - 1]] if level else self._search_folders(start)
                for folder in folders:
                    queue += [file for file in self._module_files(folder, name) if file not in queue]
        return queue[1:]

    def _module_files(self, folder: Path, dotted_name: str) -> Iterator[Path]:
        """Yield the project files that importing a name from a folder runs, such as a/__init__.py and a/b.py."""
        base = folder
        for part in dotted_name.split("."):
            base /= part
            for file in (base.with_name(base.name + ".py"), base / "__init__.py"):
                if file.is_relative_to(self._root) and file.is_file():
                    yield file

    def _named_data_files(self, module: Path) -> Iterator[Path]:
        """Yield the data files under transforms/ whose names occur in a module, since its functions may read them."""
        for name in find_file_names(self._parse(module)):
            for folder in self._search_folders(module):
                file = Path(os.path.normpath(folder / name))
                if file.is_relative_to(self._root / "transforms") and file.suffix != ".py" and file.is_file():
                    yield file

    # Running the project's code

    @contextmanager
    def running(self, file: str, error_class: type[ForgeError] = ForgeError) -> Iterator[None]:
        """Set the process up to run code of this file, and restore it afterwards.

        Inside, the file's imports work and what it prints goes to standard error. Whatever it raises becomes an error
        of `error_class`, with the line in the project at which it arose.
        """
        own_modules = self._modules.setdefault(file, {})
        search_path = [str(folder) for folder in self._search_folders(self._root / file)]
        search_path += [entry for entry in sys.path if not self._exposes_working_folder(entry)]
        # A relative path must mean the commit's file too.
        in_root = nullcontext() if self._root == self._working_folder else chdir(self._root)
        with _IMPORT_LOCK, redirect_stdout(sys.stderr), in_root:
            saved_path, saved_bytecode_setting = sys.path[:], sys.dont_write_bytecode
            # Bytecode is reused by size and whole seconds, so a quick edit could run the old code.
            sys.dont_write_bytecode = True
            saved_modules = self._evict_project_modules()
            sys.path[:] = search_path
            sys.modules.update(own_modules)
            importlib.invalidate_caches()
            try:
                yield
            except BaseException as error:
                if is_interrupt(error):
                    raise
                raise self._located_error(error, file, error_class) from error
            finally:
                own_modules.update(self._evict_project_modules())
                sys.modules.update(saved_modules)
                sys.path[:] = saved_path
                sys.dont_write_bytecode = saved_bytecode_setting

    def _exposes_working_folder(self, entry: str) -> bool:
        """Return whether an entry of `sys.path` would let a commit's code import from the working folder."""
        if self._root == self._working_folder:
            return False
        return _is_inside(self._working_folder, f"{Path(entry).resolve()}{os.sep}")

    def _evict_project_modules(self) -> dict[str, ModuleType]:
        """Remove the modules that were imported from the project from `sys.modules`, and return them."""
        # All are found before any is removed, since a namespace package asks its parent for its folder.
        names = [name for name in list(sys.modules) if self._is_project_module(name)]
        return {name: sys.modules.pop(name) for name in names}

    def _is_project_module(self, name: str) -> bool:
        if name.partition(".")[0] == "__main__":
            return False
        origin = _module_origin(name)
        return _is_inside(self._root, origin) or _is_inside(self._working_folder, origin)

    def _located_error(self, error: BaseException, file: str, error_class: type[ForgeError]) -> ForgeError:
        """Return an error for an exception in the project's code, at the innermost line that is in the project."""
        location = Location(file)
        for frame in traceback.extract_tb(error.__traceback__):
            if Path(frame.filename) in self._trees:
                location = Location(self._relative(Path(frame.filename)), frame.lineno)
        name = type(error).__name__
        if isinstance(error, ForgeError):
            problem = error.problems[0]
            located = error_class.of(replace(problem, location=problem.location or location))
        else:
            text = str(error).rstrip(".")
            message = f"{name}: {text}." if text else f"{name}."
            located = error_class(
                message, location, _hint_for(error), code=ErrorCode.TRANSFORM_FAILED, fields={"exception": name}
            )
        # The text of an exception may quote any value that the function has seen.
        located.redacted = "" if isinstance(error, SafeTextError) else f"{name}."
        return located

    def _search_folders(self, path: Path) -> list[Path]:
        return list(dict.fromkeys([path.parent, self._root / "transforms", self._root]))

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _parse(self, path: Path) -> ast.Module:
        if path not in self._trees:
            try:
                self._trees[path] = ast.parse(path.read_bytes(), path)
            except (SyntaxError, ValueError, OSError) as error:
                message = f"This is not valid Python: {getattr(error, 'msg', error)}."
                location = Location(self._relative(path), getattr(error, "lineno", None))
                raise InvalidError(message, location, code=ErrorCode.SYNTAX) from None
        return self._trees[path]


def _hint_for(error: BaseException) -> str:
    # DuckDB has no class for this error, so only its text tells.
    if "replacement scan" in str(error):
        return 'An input has a connection of its own. Run SQL on it as orders.query("o", "SELECT ... FROM o").'
    if isinstance(error, ModuleNotFoundError):
        return "Install it in FORGE's environment, or mend the name."
    return ""


def _is_inside(folder: Path, path: str) -> bool:
    """Return whether a path belongs to the project in a folder. A virtual environment in there does not."""
    if not path.startswith(f"{folder}{os.sep}"):
        return False
    return not (path.startswith(_INSTALLED_FOLDERS) or "site-packages" in path or "__pycache__" in path)


def _module_origin(name: str) -> str:
    """Return the file or folder of an imported module, or "". It reads `__dict__` so as not to wake a lazy module."""
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    try:
        return str(attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), ""))
    except (KeyError, TypeError):
        return ""


@contextmanager
def _record_opened_files() -> Iterator[set[str]]:
    """Collect the absolute path of each file that Python opens inside the block."""
    _install_audit_hook()
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so there is only one, which is idle between recordings."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if _recordings and event == "open" and not isinstance(args[0], int):
            _recordings[-1].add(str(Path(os.fsdecode(args[0])).absolute()))

    sys.addaudithook(audit)
