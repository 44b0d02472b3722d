"""A kill at any step leaves a store whose next writer finishes the erasure, unless it had not begun."""

import ast
import shutil
import subprocess
import sys

import pytest
from planted import TWO_PEOPLE, holders
from projects import REPOSITORY


@pytest.mark.parametrize("trials", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_a_killed_erasure_is_finished_by_the_next_build(scratch, trials):
    scratch.source("path: data/*.csv, key: [id]", TWO_PEOPLE).build()
    saved = shutil.copytree(scratch.root, scratch.root.with_name("saved"))
    command = [sys.executable, REPOSITORY / "tests/support/faults.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def kill_at(point):
            shutil.rmtree(scratch.root)
            shutil.copytree(saved, scratch.root)
            words = [scratch.root, "kill", point, "erase", "Person", "1", "--reason", "Request", "--yes"]
            print(*words, sep="\t", file=server.stdin, flush=True)
            return ast.literal_eval(server.stdout.readline())[0]

        points, finished = kill_at(-1), 0
        step = max(points // trials, 1)
        for point in range(step // 2, points, step):
            assert kill_at(point) < 0
            scratch.build()
            has_begun = scratch.value("SELECT count(*) FROM forge.erasures") == 1
            assert bool(holders(scratch.root / ".forge", "Quillfeather")) != has_begun, point
            assert scratch.value("SELECT count(*) FROM objects.Person") == 2 - has_begun
            scratch.forge("verify")
            finished += has_begun
    assert finished >= 2
