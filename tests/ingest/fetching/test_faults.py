import ast
import shutil
import subprocess
import sys
import threading

import pytest
from erp import TWO_ORDERS, change, declare, fetch
from projects import REPOSITORY


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the faults are injected by forking")
@pytest.mark.parametrize("fault", ["kill", "interrupt", "fill_disk"])
def test_a_fault_at_any_point_of_a_fetch_loses_and_doubles_no_row(scratch, fault):
    change(declare(scratch, settings=""), TWO_ORDERS).project.build(fetch=True)
    change(scratch, "INSERT INTO orders VALUES (3, 400, 5), (4, 800, 6)")
    saved = shutil.copytree(scratch.root, scratch.root.with_name("saved"))
    command = [sys.executable, REPOSITORY / "tests/support/faults.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def strike(point):
            shutil.rmtree(scratch.root)
            shutil.copytree(saved, scratch.root)
            print(scratch.root, fault, point, "build", "--fetch", sep="\t", file=server.stdin, flush=True)
            return ast.literal_eval(server.stdout.readline())

        points, _ = strike(-1)
        outcomes = set()
        for point in range(points):
            _, said = strike(point)
            assert "Traceback" not in said, (point, said)
            report = scratch.project.build(fetch=True)
            outcomes.add(report.fetched[0].status)
            assert scratch.rows("SELECT id FROM raw.s ORDER BY id") == [(1,), (2,), (3,), (4,)], point
            assert scratch.value("SELECT sum(cents) FROM s") == 1500, point
            assert not list(scratch.root.glob(".forge/warehouse/fetching/**/part-*"))
    assert outcomes == {"fetched", "unchanged"}


def test_fetches_of_one_source_take_turns_and_hold_up_no_build(scratch):
    fetch(change(declare(scratch, settings=""), TWO_ORDERS))
    change(scratch, "INSERT INTO orders VALUES (3, 400, 6)")
    waiting, results = threading.Event(), []

    def fetch_beside():
        results.append(fetch(scratch, progress=lambda text: "waiting" in text and waiting.set()))

    with scratch.project._workspace.store.fetching("s", lambda: None):
        (thread := threading.Thread(target=fetch_beside)).start()
        assert waiting.wait(60)
        scratch.build()
        assert not results
    thread.join()
    assert results[0].rows == 1
