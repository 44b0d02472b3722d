"""Catches a Python transform that reaches beyond its inputs. It guards against mistakes and is no sandbox."""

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

from forge_dagster.core.errors import ForgeError

_CONNECTS = (
    "socket.connect",
    "socket.bind",
    "socket.sendto",
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "sqlite3.connect",
)
_STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
_CHANGES = ("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate", "shutil.rmtree")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_HINT = "A transform turns its inputs into its result, and does nothing else."


@dataclass
class _Watch:
    root: Path
    breaches: list[str] = field(default_factory=list)

    def breach(self, event: str, args: tuple[Any, ...]) -> str | None:
        if event in _CONNECTS:
            return "opens a connection"
        if event in _STARTS:
            return "starts a process"
        if event in _CHANGES:
            return f"changes the file {args[0]}"
        if event != "open" or isinstance(args[0], int) or os.fsdecode(args[0]) == os.devnull:
            return None
        path = Path(os.fsdecode(args[0]))
        if args[2] & _WRITING:
            return f"writes the file {path}"
        in_project = not path.is_absolute() or path.is_relative_to(self.root)
        is_code = path.suffix in (".py", ".pyc") or path.is_relative_to(sys.prefix) or path.name.startswith("<")
        return f"reads the file {path}, which is not an input" if in_project and not is_code else None


_watches: list[_Watch] = []


@cache
def _install_hook() -> None:
    """An audit hook cannot be removed, so there is one, and it is idle between calls."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if _watches and (breach := _watches[-1].breach(event, args)):
            _watches[-1].breaches.append(breach)
            raise ForgeError(f"The transform {breach}.", hint=_HINT)

    sys.addaudithook(audit)


@contextmanager
def forbid_side_effects(root: Path) -> Iterator[None]:
    """Also fails if the function swallows the refusal, or writes from native code, which raises no audit event."""
    _install_hook()
    watch, printed = _Watch(root), io.StringIO()
    try:
        with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(printed), redirect_stderr(printed):
            try:
                with _no_file_may_grow():
                    _watches.append(watch)
                    try:
                        yield
                    finally:
                        _watches.pop()
            except Exception as error:
                if "File too large" not in str(error):
                    raise
                watch.breaches.append("writes a file")
            watch.breaches += [f"writes the file {file.name}" for file in Path(folder).iterdir()]
    finally:
        sys.stderr.write(printed.getvalue())
    if watch.breaches:
        raise ForgeError(f"The transform {watch.breaches[-1]}.", hint=_HINT)


@contextmanager
def _no_file_may_grow() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
