import threading
from concurrent.futures import ThreadPoolExecutor

from forge_dagster.core.caching import cached_property


def test_two_threads_compute_the_same_property_of_two_objects_at_once():
    both_inside = threading.Barrier(2, timeout=30)

    class Step:
        calls = 0

        @cached_property
        def rows(self):
            self.calls += 1
            return both_inside.wait()

    steps = Step(), Step()
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda step: step.rows, steps)) == {0, 1}
    assert ({step.rows for step in steps}, [step.calls for step in steps]) == ({0, 1}, [1, 1])
