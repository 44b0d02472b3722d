"""Catches a Python transform that reaches beyond its inputs in a test. It guards against mistakes and is no sandbox.

An audit hook sees what Python code does. Native code raises no audit events, so the function also runs in an empty
folder, with a limit of 0 on the size of any file.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from forge_dagster.core.errors import ErrorCode, ForgeError

_CONNECTION_EVENTS = (
    "socket.connect",
    "socket.bind",
    "socket.sendto",
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "sqlite3.connect",
)
_PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
_FILE_CHANGE_EVENTS = (
    "os.remove",
    "os.rename",
    "os.mkdir",
    "os.rmdir",
    "os.link",
    "os.symlink",
    "os.truncate",
    "shutil.rmtree",
)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@dataclass
class _Guard:
    """Watches one call of a function."""

    project_root: Path
    #: What it has tried. Each completes the sentence "The transform ...".
    side_effects: list[str] = field(default_factory=list)

    def side_effect_of(self, event: str, args: tuple[Any, ...]) -> str | None:
        """Return what is forbidden about an audit event, or None if it is allowed."""
        if event in _CONNECTION_EVENTS:
            return "opens a connection"
        if event in _PROCESS_EVENTS:
            return "starts a process"
        if event in _FILE_CHANGE_EVENTS:
            return f"changes the file {args[0]}"
        if event != "open":
            return None
        file, _, flags = args
        if isinstance(file, int) or os.fsdecode(file) == os.devnull:
            return None
        path = Path(os.fsdecode(file))
        if flags & _WRITE_FLAGS:
            return f"writes the file {path}"
        in_project = not path.is_absolute() or path.is_relative_to(self.project_root)
        is_code = path.suffix in (".py", ".pyc") or path.is_relative_to(sys.prefix) or path.name.startswith("<")
        return f"reads the file {path}, which is not an input" if in_project and not is_code else None


_active_guards: list[_Guard] = []


@contextmanager
def forbid_side_effects(project_root: Path) -> Iterator[None]:
    """Raise if the block tries to have a side effect, even if it catches the first error about that."""
    guard = _Guard(project_root)
    with _delay_output(), TemporaryDirectory() as folder, chdir(folder):
        try:
            with _forbid_file_growth(), _audited_by(guard):
                yield
        except Exception as error:
            # Each library has its own class for this error of the system, so only the text tells.
            if "File too large" not in str(error):
                raise
            guard.side_effects.append("writes a file")
        guard.side_effects += [f"writes the file {file.name}" for file in Path(folder).iterdir()]
    if guard.side_effects:
        raise _side_effect_error(guard.side_effects[-1])


def _side_effect_error(side_effect: str) -> ForgeError:
    hint = "A transform turns its inputs into its result, and does nothing else."
    return ForgeError(f"The transform {side_effect}.", hint=hint, code=ErrorCode.NOT_REPEATABLE)


@contextmanager
def _audited_by(guard: _Guard) -> Iterator[None]:
    _install_audit_hook()
    _active_guards.append(guard)
    try:
        yield
    finally:
        _active_guards.pop()


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so there is only one, which is idle between calls."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if _active_guards and (side_effect := _active_guards[-1].side_effect_of(event, args)):
            _active_guards[-1].side_effects.append(side_effect)
            raise _side_effect_error(side_effect)

    sys.addaudithook(audit)


@contextmanager
def _delay_output() -> Iterator[None]:
    """Hold back what the block prints. Standard error may be a file, which could not grow in the meantime."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            yield
    finally:
        sys.stderr.write(printed.getvalue())


@contextmanager
def _forbid_file_growth() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
