"""Runs commands, and tells what they cost."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

Command = list[str | Path]

FORGE = Path(sys.executable).parent / "forge"
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS": "true",
}


class Cost(NamedTuple):
    """User and system CPU seconds of the whole process, and its peak resident memory in GB, and the time taken."""

    cpu: float
    memory: float
    seconds: float


def run(folder: Path, *command: str | Path) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        start = time.monotonic()
        process = subprocess.Popen(command, cwd=folder, env=os.environ | _NO_TELEMETRY, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-3000:]}")
    memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Cost(usage.ru_utime + usage.ru_stime, memory, time.monotonic() - start)


def median_cpu(folder: Path, *command: str | Path) -> float:
    """For a command that costs the same each time."""
    return statistics.median(run(folder, *command).cpu for _ in range(3))


def write(folder: Path, files: Mapping[str, str]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|")
    print(flush=True)
