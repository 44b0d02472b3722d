"""Runs `forge` in a process of its own, forked from one that has already imported the large libraries.

Those imports take most of the time of a command on a small project. The server never opens DuckDB, whose threads would
not survive a fork.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "forge_dagster.build.publisher",
        "forge_dagster.store.iceberg.mirror",
        "forge_dagster.project",
        "rich.table",
        "typer",
    ]
)


def run_forge(arguments, folder, environment):
    with TemporaryDirectory() as outputs:
        stdout, stderr = Path(outputs, "stdout"), Path(outputs, "stderr")
        process = _PROCESSES.Process(target=_main, args=(arguments, folder, environment, stdout, stderr))
        process.start()
        process.join(timeout=500)
        if process.exitcode is None:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout.read_text(), stderr.read_text())


def _main(arguments, folder, environment, stdout, stderr):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["forge", *map(str, arguments)]
    from forge_dagster.cli.main import main

    try:
        main()
    finally:
        # A forked process would end without these.
        atexit._run_exitfuncs()
