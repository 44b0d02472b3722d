"""A job for each action, and the sensor that retries the messages to their webhooks."""

import dagster as dg

from forge_dagster.build.page_paths import dagster_name
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.wording import pluralize
from forge_dagster.dagster.action_config import config_schema, refuse_misread_keys
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.project import Project
from forge_dagster.services import outbox

#: How long a tick starts new attempts. Dagster gives it 60 seconds, and one attempt takes `outbox.TIMEOUT` at most.
SENDING_SECONDS = 15


def action_job(project: Project, action: CompiledAction) -> dg.JobDefinition:
    """Return the job `act_NAME`, which runs an action on the object that its configuration names."""
    spec = action.spec
    name = f"act_{dagster_name(spec.action)}"

    # It is never retried, since that would record a second decision.
    @dg.op(name=f"{name}_op", config_schema=config_schema(action), retry_policy=dg.RetryPolicy(max_retries=0))
    def run(context: dg.OpExecutionContext) -> None:
        config = context.op_config
        try:
            refuse_misread_keys(project, action, config)
            report = project.act(
                spec.action,
                config.get("key"),
                config.get("parameters"),
                reason=config["reason"],
                valid_from=config.get("valid_from"),
            )
        except ForgeError as error:
            raise dg.Failure(str(error), allow_retries=False) from None
        context.log.info(f"Recorded decision {report.decision}.")
        if report.error:
            context.log.warning(f"The message to the webhook has not been sent yet. {report.error}")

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
    """Return the sensor that sends waiting messages. It does so within its tick, and starts no run."""

    @dg.sensor(
        name="forge_outbox",
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Sends the messages of actions that are due for another attempt.",
    )
    def tick() -> dg.SkipReason:
        try:
            tried = outbox.send(project._workspace, seconds=SENDING_SECONDS)
        except ForgeError as error:
            raise dg.Failure(str(error)) from None
        if not tried:
            return dg.SkipReason("No message is due.")
        sent = sum(message.status == "sent" for message in tried)
        return dg.SkipReason(f"Sent {sent} of {pluralize(len(tried), 'message')}.")

    return tick
