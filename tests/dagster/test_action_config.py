"""An action's job never acts on another object than the one whose key was typed."""

import dagster as dg
import pytest
from ticks import QUIET

from forge_dagster import load_definitions

PARTS = """
    {object: Part, key: sku, properties: {sku: {type: text}, twin: {type: reference, to: Part}}}
    ---
    {mapping: m, object: Part, reads: s, key: sku, properties: {sku: sku}}
    ---
    {object: Bin, key: id, properties: {id: {type: integer}, note: {type: text}, sizes: {type: integer, many: true}}}
    ---
    {mapping: m, object: Bin, reads: s, key: id, properties: {id: id}}
    ---
    {action: pair, object: Part@1, parameters: {twin: {type: reference, to: Part}}, set: {twin: $twin}}
    ---
    {action: label, object: Bin@1, parameters: {note: text}, set: {note: $note}}
    ---
    {action: fit, object: Bin@1, parameters: {sizes: {type: integer, many: true}}, set: {sizes: $sizes}}
    """


def parts(scratch):
    rows = "".join(f"{n},{sku}\n" for n, sku in enumerate(["00101", "65", "89", "0089", "1.10", "1.1", "no"]))
    files = {"1.csv": "id,sku\n" + rows, "ontology/parts.yaml": PARTS}
    scratch.source("path: '*.csv', columns: {id: integer}", files).build()


@pytest.mark.slow
def test_keys_that_yaml_may_have_changed_are_refused_and_all_others_work(built, instance):
    project = built(parts)
    defs = load_definitions(project.root)

    def launch(job, config):
        typed = dg.config_from_yaml_strings([f"ops: {{act: {{config: {config}}}}}"])
        result = defs.resolve_job_def(job).execute_in_process(QUIET | typed, instance, raise_on_error=False)
        return [event.step_failure_data.error.message for event in result.get_step_failure_events()]

    for key, twin in [("00101", "89"), ("1.10", "89"), ("no", "89"), ("89", "00101")]:
        [message] = launch("act_pair", f"{{key: {key}, parameters: {{twin: {twin}}}}}")
        assert "Put it in quotes" in message
    with pytest.raises(dg.DagsterInvalidConfigError):
        launch("act_label", "{key: 1, parameters: {note: 007}}")
    for key in ("'00101'", "'65'", "89", "0089"):
        assert launch("act_pair", f"{{key: {key}, parameters: {{twin: 89}}}}") == []
    for key in ("1", "'2'"):
        assert launch("act_label", f"{{key: {key}, parameters: {{note: full}}}}") == []
    acted_on = [each.about["object"] for each in project.project._workspace.store.ledger.decisions()]
    assert acted_on == ["00101", "65", "89", "0089", "1", "2"]
    assert launch("act_fit", "{key: 1, parameters: {sizes: [10, 9]}}") == []
    project.build()
    assert project.value("SELECT sizes FROM objects.Bin WHERE id = 1") == [9, 10]
