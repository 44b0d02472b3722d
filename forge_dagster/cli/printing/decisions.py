"""Prints recorded decisions, the edits of an action, and the messages to webhooks."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from forge_dagster.cli.output import print_json, print_line, print_table, print_warning

if TYPE_CHECKING:
    from forge_dagster.services.results import ActionReport

_OUTBOX_COLUMNS = ("id", "action", "event", "decision", "status", "attempts", "error")


def print_decision(decision: int, *, as_json: bool = False) -> None:
    if as_json:
        print_json({"decision": decision})
    else:
        print(f"Recorded decision {decision}. The next build applies it, and forge undo {decision} takes it back.")


def print_action(report: "ActionReport") -> None:
    if report.effect:
        print_line(f"{report.action} {report.effect} {report.type} {report.key}.")
    for name, value in report.set.items():
        print_line(f"{report.type} {report.key}: {name} = {'NULL' if value is None else value}")
    if report.notification == "sent":
        print("The message to the webhook was sent.")
    elif report.notification == "skipped":
        print("No message goes to the webhook from a data branch.")
    print_decision(report.decision)


def print_outbox(messages: Sequence[Mapping[str, Any]]) -> None:
    if messages:
        print_table(_OUTBOX_COLUMNS, ([str(message[name] or "") for name in _OUTBOX_COLUMNS] for message in messages))
    else:
        print("No message is waiting.")


def warn_of_unsent_message(error: str | None) -> None:
    sentences = ("The message to the webhook has not been sent yet.", error, "forge outbox --send tries again.")
    print_warning(" ".join(filter(None, sentences)))
