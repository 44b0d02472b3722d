"""A job for each action, and the sensor that sends what their webhooks have not taken yet."""

from typing import Any

import dagster as dg

from forge_dagster.build.page_paths import dagster_name
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.wording import pluralize
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.project import Project
from forge_dagster.services import outbox

_TYPES: dict[str, Any] = {"integer": int, "boolean": bool, "number": dg.Any, "reference": dg.Any}
#: Dagster gives a tick 60 seconds. The last attempt starts within these, and takes `outbox.TIMEOUT` at most.
SENDING_SECONDS = 15


def action_job(project: Project, action: CompiledAction) -> dg.JobDefinition:
    spec, name = action.spec, f"act_{dagster_name(action.spec.action)}"
    parameters = {
        key: dg.Field(
            _TYPES.get(each.type, str),
            is_required=each.required and each.default is None,
            description=each.description or each.type,
        )
        for key, each in spec.parameters.items()
    }
    schema = {
        "key": dg.Field(dg.Any, description=f"The key of the {action.type}."),
        **({"parameters": parameters} if parameters else {}),
        "reason": dg.Field(str, default_value="", description="Why, for the record."),
        "valid_from": dg.Field(str, is_required=False, description="When the edit begins. Now by default."),
    }

    # Running it a second time would be a second decision.
    @dg.op(name=f"{name}_op", config_schema=schema, retry_policy=dg.RetryPolicy(max_retries=0))
    def run(context: dg.OpExecutionContext) -> None:
        given = context.op_config
        try:
            report = project.act(
                spec.action,
                given["key"],
                given.get("parameters"),
                reason=given["reason"],
                valid_from=given.get("valid_from"),
            )
        except ForgeError as error:
            raise dg.Failure(str(error), allow_retries=False) from None
        context.log.info(f"Recorded decision {report.decision}.")
        if report.error:
            context.log.warning(f"The webhook is not told yet. {report.error}")

    @dg.job(
        name=name,
        description=spec.description or f"Runs {spec.action} on one {action.type}.",
        executor_def=dg.in_process_executor,
        tags={"dagster/max_retries": "0"},
    )
    def job() -> None:
        run.alias("act")()

    return job


def outbox_sensor(project: Project) -> dg.SensorDefinition:
    @dg.sensor(
        name="forge_outbox",
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Sends the messages of actions that are due for another attempt.",
    )
    def sense() -> dg.SkipReason:
        try:
            tried = outbox.send(project._workspace, seconds=SENDING_SECONDS)
        except ForgeError as error:
            return dg.SkipReason(str(error))
        sent = sum(each.status == "sent" for each in tried)
        return dg.SkipReason(f"Sent {sent} of {pluralize(len(tried), 'message')}." if tried else "No message is due.")

    return sense
