"""Runs commands of FORGE in child processes, and lets a fault strike at one point of each.

Each line of its input holds a folder, a fault, a point and the command's words, between tabs. It answers with the exit
status and the output. With the point -1 nothing strikes, and the status is the number of points.

There is a point at whatever touches the disk: writing a table's file, flushing or renaming a file, and each transaction
that writes to the ledger or the catalog. Ctrl-C strikes after it, when the caller does not know that it is done, and
the other faults before. The catalog's have points at the transactions alone.
"""

import os
import resource
import signal
import sqlite3
import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultDialect

import forge_dagster.build.publisher
import forge_dagster.services.maintain
import forge_dagster.store.iceberg.mirror  # noqa: F401
from forge_dagster.cli.main import main
from forge_dagster.sql.writer import TableWriter

HELD = []


def kill(_):
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt(_):
    signal.raise_signal(signal.SIGINT)


def fill_disk(_):
    """From here on the system refuses every write to a file."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))


def lock_catalog(folder):
    HELD.append(sqlite3.connect(folder / ".forge/catalog.db", timeout=0, isolation_level=None))
    with suppress(sqlite3.OperationalError):
        HELD[-1].execute("BEGIN EXCLUSIVE")


def cut_off_catalog(_):
    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def refuse(connection, *_):
        if connection.engine.url.database.endswith("catalog.db"):
            raise sa.exc.OperationalError("", None, OSError("unreachable"))


FAULTS = {each.__name__: each for each in (kill, interrupt, fill_disk, lock_catalog, cut_off_catalog)}


def run(folder, fault, point, command):
    passed = 0

    def reach():
        nonlocal passed
        passed += 1
        if passed - 1 == point:
            FAULTS[fault](folder)

    def around(owner, name, counts=lambda *_: True):
        @wraps(function := getattr(owner, name))
        def wrapped(*arguments, **named):
            if not counts(*arguments):
                return function(*arguments, **named)
            if fault != "interrupt":
                reach()
            result = function(*arguments, **named)
            if fault == "interrupt":
                reach()
            return result

        setattr(owner, name, wrapped)

    if not fault.endswith("catalog"):
        around(TableWriter, "_copy")
        around(os, "fsync", lambda descriptor: not Path(f"/dev/fd/{descriptor}").is_dir())
        around(Path, "replace")
    around(DefaultDialect, "do_commit", lambda _, connection: connection.in_transaction)
    # A locked catalog is waited for, which would make up most of the test's time.
    connect = sqlite3.dbapi2.connect
    sqlite3.dbapi2.connect = lambda *arguments, **named: connect(*arguments, **{"timeout": 0.05, **named})
    sys.argv = ["forge", "-C", str(folder), *command]
    try:
        main()
    except SystemExit as end:
        return passed if point < 0 and not end.code else end.code or 0
    return 0


def answer(folder, fault, point, *command):
    """Forking saves the imports. This process itself never opens DuckDB, whose threads would not survive that."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        sys.stdout = sys.stderr = os.fdopen(writer, "w", buffering=1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            os._exit(run(Path(folder), fault, int(point), command))
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(99)
    os.close(writer)
    with os.fdopen(reader) as output:
        said = output.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), said


if __name__ == "__main__":
    for line in sys.stdin:
        print(repr(answer(*line.rstrip("\n").split("\t"))), flush=True)
