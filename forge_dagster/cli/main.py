"""The entry point of `forge`. It turns FORGE's errors into messages and exit statuses."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import typer

#: The modules of `cli.commands` with their commands, in the order in which `forge --help` lists them.
COMMANDS_BY_MODULE = {
    "project": ("init", "source", "check", "test", "schemas"),
    "dbt": ("import",),
    "build": ("fetch", "build", "status", "expect", "verify"),
    "query": ("query",),
    "tables": ("tables",),
    "objects": ("show", "act", "outbox", "undo", "conflict"),
    "matching": ("match",),
    "lineage": ("lineage", "impact", "trace"),
    "release": ("diff", "approve", "merge", "release", "rollback", "releases", "branch"),
    "store": ("maintain", "backup", "store"),
    "erasure": ("erase", "readmit"),
    "serving": ("console", "serve", "token"),
    "client": ("client",),
}


def main() -> None:
    # Most objects here come from imports, and never become garbage. Scanning them would cost a quarter of the start-up.
    # That is also why the rest of FORGE is imported only after this line.
    gc.set_threshold(1_000_000, 20, 20)
    # When NumPy is imported, its threads would otherwise spin for a tenth of a second while they wait for work.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Pydantic would otherwise read the metadata of every installed package, to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    from forge_dagster.cli.output import print_error
    from forge_dagster.core.errors import ForgeError, InvalidError

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    global_options, rest = _split_global_options(sys.argv[1:])
    # The parser expects them before the command's name.
    arguments = global_options + rest
    try:
        if arguments in (["build"], ["build", "--json"]):
            _build_everything(as_json="--json" in arguments)
        else:
            load_app(rest[0] if rest else None)(arguments, prog_name="forge")
    except ForgeError as error:
        print_error(error, as_json="--json" in arguments)
        sys.exit(2 if isinstance(error, InvalidError) else 1)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes the output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        message = str(error.strerror or error)
        if error.filename:
            message += f": {error.filename}"
        print_error(ForgeError(f"{message}."), as_json=False)
        sys.exit(1)
    finally:
        # This spares the last collection at exit.
        gc.freeze()


def _build_everything(as_json: bool) -> None:
    """Run a plain `forge build` without Typer, which would take a quarter of a build with nothing to do."""
    try:
        from forge_dagster.cli.building import nearest_project, run_build
        from forge_dagster.project import Project

        ok = run_build(Project.open(nearest_project()), as_json=as_json)
    except KeyboardInterrupt:
        # The same status as Typer's.
        sys.exit(130)
    sys.exit(0 if ok else 1)


def load_app(command: str | None = None) -> "typer.Typer":
    """Return the application with all of its commands, or with only the module of a `command` that exists.

    Typer takes a millisecond or two to prepare each command.
    """
    from forge_dagster.cli.app import app

    modules = [module for module, commands in COMMANDS_BY_MODULE.items() if command in commands]
    for name in modules or COMMANDS_BY_MODULE:
        import_module(f"forge_dagster.cli.commands.{name}")
    return app


def _split_global_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the options that all commands share, and the other arguments."""
    global_options: list[str] = []
    rest: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            rest += [word, *words]
        elif word in ("-C", "--branch") and (value := next(words, None)) is not None:
            global_options += [word, value]
        elif word == "--verbose" or word.startswith("--branch="):
            global_options.append(word)
        else:
            rest.append(word)
    return global_options, rest
