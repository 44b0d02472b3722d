"""Random deliveries, compared with a model that replays them one row at a time."""

from collections import Counter
from itertools import pairwise
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import Scratch

ROWS = st.lists(st.tuples(st.sampled_from(["1", "2", None]), st.sampled_from(["a", "b", "gone"])), max_size=4)
DELIVERIES = st.lists(st.tuples(st.integers(1, 3), ROWS, st.booleans()), min_size=2, max_size=7)
SETTINGS = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["mode: append", "mode: append", "mode: snapshot", "on_rewrite: append"]),
        "order": st.sampled_from(["path", "arrival"]),
        "keyed": st.sampled_from([True, True, False]),
    }
)


def model(settings, deliveries):
    files = list(deliveries if settings["mode"] == "on_rewrite: append" else dict(deliveries).items())
    if settings["order"] == "path":
        files.sort(key=lambda file: file[0])
    if not settings["keyed"] and settings["mode"] != "mode: snapshot":
        first = {}
        for name, rows in (each for each in deliveries if each in files):
            first.setdefault(tuple(rows), name)
        files = [(name, rows) for name, rows in files if first[tuple(rows)] == name]
    rows = [row for _, rows in (files[-1:] if settings["mode"] == "mode: snapshot" else files) for row in rows]
    return Counter((k, v) for k, v in dict(rows).items() if v != "gone") if settings["keyed"] else Counter(rows)


@pytest.mark.slow
@given(SETTINGS, DELIVERIES)
def test_rows_and_history_equal_the_model(settings, steps):
    with TemporaryDirectory() as folder:
        keyed = ", key: [k], order_by: _line, deleted_when: v = 'gone'" if settings["keyed"] else ""
        scratch = Scratch(folder).source(
            f"path: '*.csv', order: {settings['order']}, {settings['mode']}{keyed}, may_be_empty: true"
        )
        if keyed:
            scratch.write({"transforms/versions.sql": "FROM history.s"})
        deliveries = []
        for name, rows, only_raw in steps:
            if dict(deliveries).get(name) != rows:
                deliveries.append((name, rows))
                scratch.write({f"{name}.csv": "k,v\n" + "".join(f"{k or ''},{v}\n" for k, v in rows)})
                scratch.build("raw.s") if only_raw else scratch.build()
        scratch.build()
        assert Counter(scratch.rows("FROM s")) == model(settings, deliveries)
        if keyed:
            versions = scratch.rows("FROM versions ORDER BY k, _from")
            arrivals = scratch.rows("SELECT arrived_at FROM forge.deliveries ORDER BY number")
            for count, (moment,) in enumerate(arrivals, 1):
                held = Counter((k, v) for k, v, start, end in versions if start <= moment and (not end or moment < end))
                assert held == model(settings, deliveries[:count])
            assert not any((*one[:2], one[3]) == other[:3] for one, other in pairwise(versions))
        assert all("unchanged" in dataset.reason for dataset in scratch.build(full=True).values())
