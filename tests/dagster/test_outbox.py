"""Slow receivers do not hold up the sensor that sends webhooks."""

from datetime import timedelta

import dagster as dg
import pytest
from projects import SHOP
from receiver import receiver

from forge_dagster import load_definitions

ONTOLOGY = """
    {object: Person, key: id, properties: {id: {type: integer}}}
    ---
    {mapping: m, object: Person, reads: people, key: id, properties: {id: id}}
    ---
    {action: call, object: Person@1, notify: {url_env: SLOW}}
    ---
    {action: write, object: Person@1, notify: {url_env: QUICK}}
    """


def shop_with_actions(scratch):
    scratch.write(SHOP).write({"ontology/p.yaml": ONTOLOGY}).build("Person")


@pytest.fixture
def shop(built):
    return built(shop_with_actions)


@pytest.fixture
def servers(shop, monkeypatch):
    """Two messages wait for the slow receiver, and then two for the quick one."""
    for name, value in {"AT_ONCE": (0,), "FIRST_WAIT": timedelta(), "TIMEOUT": 1}.items():
        monkeypatch.setattr(f"forge_dagster.services.outbox.{name}", value)
    for action in ("call", "write"):
        for key in (1, 2):
            assert shop.project.act(action, key).notification == "pending"
    with receiver() as slow, receiver() as quick:
        monkeypatch.setenv("SLOW", slow.url)
        monkeypatch.setenv("QUICK", quick.url)
        yield slow, quick


def tick(shop, instance):
    sensor = load_definitions(shop.root).resolve_sensor_def("forge_outbox")
    return sensor.evaluate_tick(dg.build_sensor_context(instance=instance)).skip_message


def test_a_receiver_that_trickles_its_answer_is_cut_off_once_in_a_tick(shop, instance, servers):
    slow, quick = servers
    slow.trickles = True
    assert tick(shop, instance) == "Sent 2 of 3 messages."
    assert slow.hung_up.wait(60)
    assert (len(slow.posts), len(quick.posts)) == (1, 2)
    assert "did not answer within" in shop.project.outbox()[0]["error"]
    slow.trickles = False
    assert tick(shop, instance) == "Sent 2 of 2 messages."


@pytest.mark.slow
def test_a_tick_that_is_out_of_time_leaves_the_rest_and_receivers_take_turns(shop, instance, servers, monkeypatch):
    monkeypatch.setattr("forge_dagster.dagster.actions.SENDING_SECONDS", 0)
    slow, quick = servers
    slow.ready.clear()
    assert [tick(shop, instance) for _ in range(4)] == ["Sent 0 of 1 message.", "Sent 1 of 1 message."] * 2
    assert [body["object"] for _, body in quick.posts] == ["1", "2"]
