"""Independent steps run side by side, and the build comes out as if they had run one by one."""

import json
import signal
import threading
from collections import defaultdict

import pytest
from projects import Built, Scratch

from forge_dagster.build import scheduler
from forge_dagster.pipeline.slices import SliceCache
from forge_dagster.sql.engine import Engine
from forge_dagster.transforms.sql_step import SqlStep

#: Long enough for any machine. It only keeps a broken test from hanging.
PATIENCE = 120
ENDLESS = "SELECT count(*) FROM range(1000000000000000) t(i) WHERE hash(i) = 1"
CALLER, WORKER = "caller", "worker"


def declare(scratch, engine="threads: 2", **files):
    """Two sources, and the transforms a, b and c, which read both and not each other."""
    sources = "".join(f"  {name}: {{path: '{name}/*.csv', key: [id]}}\n" for name in ("orders", "people"))
    joined = "SELECT o.id, p.town, o.amount::BIGINT * {} AS amount FROM orders o JOIN people p ON p.id = o.person"
    return scratch.write(
        {
            "forge.yaml": f"name: t\nengine: {{{engine}}}\nsources:\n{sources}",
            "orders/1.csv": "id,person,amount\n" + "".join(f"{n},{n % 2},{n}\n" for n in range(1, 11)),
            "people/1.csv": "id,town\n0,Bonn\n1,Ulm\n",
            **{f"transforms/{name}.sql": joined.format(factor) for factor, name in enumerate("abc", 1)},
            **{f"transforms/{name.replace('_', '.')}": text for name, text in files.items()},
        }
    )


def totals(scratch):
    return [scratch.value(f"SELECT sum(amount) FROM {name}") for name in "abc"]


def data_files(scratch, name):
    return list(scratch.root.glob(f".forge/warehouse/datasets/{name}/data/*"))


class Stages:
    """Notes where each SQL transform is staged, and lets a test act at that point."""

    def __init__(self):
        self.places = defaultdict(list)
        self.running = set()
        #: By transform: what to call with its context when it starts on a worker.
        self.on_worker = {}

    def meet(self, *names):
        """Make each of these wait until all are running."""
        barrier = threading.Barrier(len(names), timeout=PATIENCE)
        self.on_worker |= dict.fromkeys(names, lambda _: barrier.wait())


@pytest.fixture
def stages(monkeypatch):
    monkeypatch.setattr(scheduler, "MIN_BYTES", 0)
    noted, stage = Stages(), SqlStep.stage

    def watched(step, context):
        is_on_caller = threading.current_thread() is threading.main_thread()
        noted.places[step.name].append(CALLER if is_on_caller else WORKER)
        assert not (is_on_caller and noted.running)
        noted.running.add(step.name)
        try:
            if not is_on_caller and step.name in noted.on_worker:
                noted.on_worker[step.name](context)
            return stage(step, context)
        finally:
            noted.running.remove(step.name)

    monkeypatch.setattr(SqlStep, "stage", watched)
    return noted


def test_steps_run_at_once_and_are_reported_and_recorded_in_order(scratch, stages, tmp_path):
    alone = declare(Scratch(tmp_path / "alone"), "parallel_steps: 1", d_sql="FROM a").build()
    assert stages.places == {name: [CALLER] for name in "abcd"}

    # The first of them ends last.
    stages.places.clear()
    last_has_begun, said = threading.Event(), []
    stages.on_worker = {"a": lambda _: last_has_begun.wait(PATIENCE), "c": lambda _: last_has_begun.set()}
    project = declare(scratch, d_sql="FROM a").project
    built = Built(project.build(progress=lambda text: said.append((text, threading.current_thread()))))
    assert [stages.places[name] for name in "abc"] == [[WORKER]] * 3
    assert totals(scratch) == [55, 110, 165]
    assert [(each.name, each.reason, each.rows) for each in built.values()] == [
        (each.name, each.reason, each.rows) for each in alone.values()
    ]
    assert scratch.rows("SELECT dataset FROM forge.runs WHERE len(dataset) = 1 ORDER BY finished_at") == [
        (name,) for name in "abcd"
    ]
    assert ("building c", threading.main_thread()) in said
    assert {thread for _, thread in said} == {threading.main_thread()}


def test_updates_side_by_side_share_the_change_of_their_input(scratch, stages, monkeypatch):
    declare(scratch, "parallel_steps: 3, incremental: always").build()
    stages.places.clear()
    stages.meet("a", "b", "c")
    found, change = [], SliceCache.change
    monkeypatch.setattr(SliceCache, "change", lambda *given: found.append(shared := change(*given)) or shared)
    built = scratch.write({"orders/2.csv": "id,person,amount\n1,0,101\n"}).build()
    assert [(built[name].mode, stages.places[name]) for name in "abc"] == [("incremental", [WORKER])] * 3
    assert totals(scratch) == [155, 310, 465]
    assert (len(found) >= 3, len(set(found))) == (True, 1)
    assert {each.status for each in scratch.project.verify().datasets} == {"equal"}


@pytest.mark.parametrize("engine", ["threads: 1", "threads: 2, memory_limit: 400MB"])
def test_steps_run_one_by_one_without_the_threads_or_the_memory(scratch, stages, engine):
    declare(scratch, engine).build()
    assert stages.places == {name: [CALLER] for name in "abc"}


def test_only_steps_with_much_to_process_run_side_by_side(scratch, stages, monkeypatch):
    def deliver(name, ids):
        stages.places.clear()
        rows = "".join(f"{n},1,{n**3 % 1_000_003}\n" for n in ids)
        scratch.write({f"orders/{name}.csv": f"id,person,amount\n{rows}"}).build()
        return {place for places in stages.places.values() for place in places}

    monkeypatch.setattr(scheduler, "MIN_BYTES", 10_000)
    declare(scratch)
    assert deliver("2", range(5)) == {CALLER}
    assert deliver("3", range(10_000)) == {WORKER}
    assert deliver("4", range(10_000, 10_005)) == {CALLER}


def test_a_python_transform_runs_alone_on_the_calling_thread(scratch, stages):
    function = """
        import pathlib, threading
        import pyarrow as pa
        from forge_dagster import transform

        @transform(reads=["orders", "people"])
        def ab(orders: pa.Table, people: pa.Table):
            is_main = threading.current_thread() is threading.main_thread()
            running = (pathlib.Path(__file__).parents[1] / ".forge/cache/unfinished-steps.json").read_text()
            return pa.table({"is_main": [is_main], "running": [running]})
        """
    stages.meet("c", "d")
    built = declare(scratch, ab_py=function, d_sql="FROM a").build()
    assert (list(built)[-3:], stages.places["d"]) == (["c", "ab", "d"], [WORKER])
    assert scratch.rows("FROM ab") == [(True, '["ab"]')]


def test_a_failure_is_that_of_the_step_alone_and_leaves_no_files(scratch, stages):
    failing = "SELECT town::INTEGER AS n FROM people, orders"
    built = declare(scratch, b_sql=failing, d_sql="FROM b", c_yaml="expect: [{holds: amount < 0}]").build(ok=False)
    assert [built[name].status for name in "abcd"] == ["built", "failed", "failed", "blocked"]
    assert built["b"].error.startswith("transforms/b.sql:1: Could not convert string")
    assert built["c"].error.startswith("Staged data rejected")
    assert [stages.places[name] for name in "abc"] == [[WORKER], [WORKER, CALLER], [WORKER]]
    assert data_files(scratch, "b") == data_files(scratch, "c") == []


def test_a_step_that_runs_out_of_memory_beside_others_is_built_alone_like_all_after_it(scratch, stages):
    def exhaust(context):
        context.engine.execute("SELECT list(i) FROM range(200000000) t(i)")

    stages.on_worker["a"] = exhaust
    declare(scratch, "threads: 2, memory_limit: 600MB", d_sql="FROM a", e_sql="FROM a").build()
    assert [stages.places[name] for name in "ade"] == [[WORKER, CALLER], [CALLER], [CALLER]]
    assert totals(scratch) == [55, 110, 165]


def test_a_step_that_breaks_the_database_fails_no_other(scratch, stages):
    stages.on_worker["b"] = lambda context: context.engine._database.connection.close()
    declare(scratch).build()
    assert stages.places["b"] == [WORKER, CALLER]
    assert totals(scratch) == [55, 110, 165]


def test_ctrl_c_stops_all_workers_and_publishes_nothing_of_them(scratch, stages):
    def press_ctrl_c(context):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        context.engine.execute(ENDLESS)

    # By the time that c starts, b is staged and waits for its turn.
    stages.on_worker = {"a": lambda context: context.engine.execute(ENDLESS), "c": press_ctrl_c}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            declare(scratch).build()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (stages.running, data_files(scratch, "b")) == (set(), [])
    assert {name: status for name, (status, _) in scratch.status().items()} == dict.fromkeys("abc", "stale")
    assert not (scratch.root / ".forge/cache/unfinished-steps.json").exists()
    stages.on_worker.clear()
    scratch.build()
    assert totals(scratch) == [55, 110, 165]


def test_steps_that_were_running_in_a_crash_go_last_and_alone(scratch, stages):
    log, listed = scratch.root / ".forge/cache/unfinished-steps.json", []
    barrier = threading.Barrier(2, lambda: listed.extend(json.loads(log.read_text())), PATIENCE)
    stages.on_worker = dict.fromkeys("ab", lambda _: barrier.wait())
    declare(scratch).build()
    assert listed == ["a", "b"]

    log.write_text(json.dumps(listed))
    stages.places.clear()
    scratch.build(full=True)
    assert list(stages.places.items()) == [(name, [CALLER]) for name in "cab"]


def test_sources_that_load_side_by_side_both_remember_their_files(scratch, stages, monkeypatch):
    monkeypatch.setattr("forge_dagster.ingest.landing.folder._tick_ns", lambda _: 0)
    barrier, worker = threading.Barrier(2, timeout=PATIENCE), Engine.worker
    monkeypatch.setattr(Engine, "worker", lambda engine: (barrier.wait(), worker(engine))[1])
    declare(scratch).build("orders", "people")
    assert set(json.loads((scratch.root / ".forge/cache/landing.json").read_text())) == {"orders/1.csv", "people/1.csv"}
