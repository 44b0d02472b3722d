"""The entry point. It turns FORGE's errors into messages and exit statuses."""

import gc
import io
import os
import sys


def main() -> None:
    # Most objects here are those of imports, which never become garbage. Looking at them costs a quarter of start-up.
    gc.set_threshold(200_000, 20, 20)
    from forge_dagster.cli import commands, console, origins, review, stewards, upkeep  # noqa: F401
    from forge_dagster.cli.app import app
    from forge_dagster.cli.output import print_error
    from forge_dagster.core.errors import ForgeError, InvalidError

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _options_first(sys.argv[1:])
    try:
        app(arguments, prog_name="forge")
    except ForgeError as error:
        print_error(error, as_json="--json" in arguments)
        sys.exit(2 if isinstance(error, InvalidError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print_error(ForgeError(f"{error.strerror or error}: {error.filename or ''}".strip(": ") + "."), as_json=False)
        sys.exit(1)
    finally:
        gc.freeze()


def _options_first(arguments: list[str]) -> list[str]:
    """The options that every command takes may stand anywhere."""
    first: list[str] = []
    rest: list[str] = []
    words = iter(arguments)
    for word in words:
        if word in ("-C", "--branch") and (value := next(words, None)) is not None:
            first += [word, value]
        else:
            (first if word.startswith("--branch=") else rest).append(word)
    return first + rest
