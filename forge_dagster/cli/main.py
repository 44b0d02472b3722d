"""The entry point. It turns FORGE's errors into messages and exit statuses."""

import gc
import io
import os
import sys


def main() -> None:
    # Most objects here are those of imports, which never become garbage. Looking at them costs a quarter of start-up.
    gc.set_threshold(200_000, 20, 20)
    from forge_dagster.cli import commands, origins, stewards  # noqa: F401
    from forge_dagster.cli.app import app
    from forge_dagster.cli.output import print_error
    from forge_dagster.errors import ForgeError, InvalidError

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:]
    if "-C" in arguments[:-1]:
        at = arguments.index("-C")
        arguments = [*arguments[at : at + 2], *arguments[:at], *arguments[at + 2 :]]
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
