"""The entry point of `forge`. It turns FORGE's errors into messages and exit statuses."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import typer

#: The modules of `cli.commands`, in the order in which `forge --help` lists their commands.
_COMMAND_MODULES = ("project", "build", "query", "objects", "matching", "lineage", "release", "store", "console")


def main() -> None:
    # Most objects here come from imports, and never become garbage. Scanning them would cost a quarter of the start-up.
    # That is also why the rest of FORGE is imported only after this line.
    gc.set_threshold(200_000, 20, 20)
    from forge_dagster.cli.output import print_error
    from forge_dagster.core.errors import ForgeError, InvalidError

    app = load_app()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _global_options_first(sys.argv[1:])
    try:
        app(arguments, prog_name="forge")
    except ForgeError as error:
        print_error(error, as_json="--json" in arguments)
        sys.exit(2 if isinstance(error, InvalidError) else 1)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes the output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        message = str(error.strerror or error)
        if error.filename:
            message += f": {error.filename}"
        print_error(ForgeError(f"{message}."), as_json=False)
        sys.exit(1)
    finally:
        # This spares the last collection at exit.
        gc.freeze()


def load_app() -> "typer.Typer":
    """Return the application, with all of its commands registered."""
    from forge_dagster.cli.app import app

    for name in _COMMAND_MODULES:
        import_module(f"forge_dagster.cli.commands.{name}")
    return app


def _global_options_first(arguments: list[str]) -> list[str]:
    """Move the options that all commands share before the command's name, which is where the parser expects them."""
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
    return global_options + rest
