"""Sends the messages to webhooks that actions have stored.

A message is stored in the same transaction as its decision, so none is lost. The command that stores it tries a few
times at once, and Dagster's sensor goes on from there, with growing waits. A message may arrive twice, so receivers
get its id as the idempotency key. Builds never send anything.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ForgeError
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Decision, OutboxMessage, SendAttempt, now

#: The seconds to wait before each attempt of the command that stores a message.
AT_ONCE = (0, 0.5, 2)
#: The wait after those attempts. Each further wait is twice the one before.
FIRST_WAIT = timedelta(seconds=20)
#: The last of these attempts comes about a day after the first.
MOST_ATTEMPTS = 15
#: The seconds that one attempt may take in all.
TIMEOUT = 10


@dataclass(frozen=True)
class OutboxEntry:
    """A message with its decision and all attempts to send it."""

    message: OutboxMessage
    decision: Decision
    attempts: list[SendAttempt]

    @property
    def status(self) -> str:
        """`sent`, `pending`, or `failed` once it is no longer retried automatically."""
        if any(attempt.error is None for attempt in self.attempts):
            return "sent"
        return "failed" if len(self.attempts) >= MOST_ATTEMPTS else "pending"

    @property
    def receiver(self) -> str:
        """A text that is equal for all messages to the same webhook."""
        return repr(self.message.webhook)

    @property
    def queue(self) -> tuple[str, str, str]:
        """The receiver and the object. Messages with the same queue are sent strictly in order."""
        return self.receiver, self.decision.dataset, self.decision.about["object"]

    @property
    def due_at(self) -> datetime | None:
        """When the next attempt should be made, if the message is pending."""
        if self.status != "pending":
            return None
        if len(self.attempts) < len(AT_ONCE):
            return self.decision.decided_at
        doublings = len(self.attempts) - len(AT_ONCE)
        wait: timedelta = FIRST_WAIT * 2**doublings
        return self.attempts[-1].at + wait

    @property
    def body(self) -> dict[str, Any]:
        """The JSON that is posted. The message of an undo names the decision that it undoes."""
        return {
            "id": self.message.id,
            **self.message.body,
            "decision": self.decision.undoes or self.decision.id,
            "decided_by": self.decision.decided_by,
            "decided_at": self.decision.decided_at.isoformat(),
            "reason": self.decision.reason,
        }

    def to_row(self) -> dict[str, Any]:
        """Return the row that `forge outbox` and the table forge.outbox show. It has no values of the object."""
        last = self.attempts[-1] if self.attempts else None
        return {
            "id": self.message.id,
            "dataset": self.decision.dataset,
            "action": self.message.body["action"],
            "event": self.message.body["event"],
            "decision": self.body["decision"],
            "status": self.status,
            "attempts": len(self.attempts),
            "last_attempt_at": last.at.isoformat() if last else None,
            "next_attempt_at": self.due_at.isoformat() if self.due_at else None,
            "error": last.error if last and self.status != "sent" else None,
        }


def read_outbox(ledger: Ledger, until: datetime | None = None) -> list[OutboxEntry]:
    """Return all messages in the order of their decisions, as they are now or as they were at a time."""
    decisions = {
        decision.id: decision for decision in ledger.decisions() if until is None or decision.decided_at <= until
    }
    attempts: dict[str, list[SendAttempt]] = defaultdict(list)
    for attempt in ledger.attempts():
        if until is None or attempt.at <= until:
            attempts[attempt.message].append(attempt)
    return [
        OutboxEntry(message, decisions[message.decision], attempts[message.id])
        for message in ledger.messages()
        if message.decision in decisions
    ]


def send(
    workspace: Workspace,
    *,
    force: bool = False,
    seconds: float = math.inf,
    only: Callable[[OutboxEntry], bool] = lambda _: True,
) -> list[OutboxEntry]:
    """Try each message that is due once, and return those that were tried as they stand afterwards.

    Once a receiver has timed out, its other messages stay due for the next call, unless they are forced.

    Args:
        force: Try all messages that are not sent, due or not.
        seconds: No attempt but the first starts after this much time.
        only: Chooses the messages that may be tried. Any other holds up the later ones of its queue.
    """
    if not workspace.is_production:
        raise ForgeError("Messages are sent from the mainline only.", hint=f"Switch to {workspace.mainline}.")
    deadline = time.monotonic() + seconds
    ledger = workspace.store.ledger
    tried: list[OutboxEntry] = []
    blocked_queues = set()
    timed_out_receivers = set()
    for entry in _unsent_in_fair_order(read_outbox(ledger)):
        if tried and time.monotonic() >= deadline:
            break
        is_due = entry.due_at is not None and entry.due_at <= now() and entry.receiver not in timed_out_receivers
        if entry.queue in blocked_queues or not (force or is_due) or not only(entry):
            blocked_queues.add(entry.queue)
            continue
        attempt, timed_out = _try_to_send(ledger, entry)
        tried.append(replace(entry, attempts=[*entry.attempts, attempt]))
        if attempt.error is not None:
            blocked_queues.add(entry.queue)
        if timed_out:
            timed_out_receivers.add(entry.receiver)
    return sorted(tried, key=lambda entry: entry.decision.id)


def _unsent_in_fair_order(entries: list[OutboxEntry]) -> list[OutboxEntry]:
    """Put the receiver that was tried longest ago first, so that a slow one cannot use up the time of every call.

    The sort is stable, so each receiver's messages stay in the order of their decisions.
    """
    last_tried: dict[str, float] = defaultdict(float)
    for entry in entries:
        for attempt in entry.attempts:
            last_tried[entry.receiver] = max(last_tried[entry.receiver], attempt.at.timestamp())
    unsent = [entry for entry in entries if entry.status != "sent"]
    return sorted(unsent, key=lambda entry: last_tried[entry.receiver])


def send_now(workspace: Workspace, message: OutboxMessage) -> tuple[str, str | None]:
    """Try a newly stored message a few times. Return its status, and the reason if it is not sent.

    A server does so only after it has answered, since the next decision should not wait for a webhook.
    """
    if workspace.serving:
        workspace.serving.after_answer(lambda present: send_now(present, message))
        return "pending", None
    ledger = workspace.store.ledger
    error: str | None = "An earlier message about this object is not sent yet."
    for wait in AT_ONCE:
        time.sleep(wait)
        # Read anew each time, since the sensor may be sending too.
        entries = read_outbox(ledger)
        entry = next(entry for entry in entries if entry.message.id == message.id)
        if entry.status == "sent":
            return "sent", None
        first_in_queue = next(other for other in entries if other.status != "sent" and other.queue == entry.queue)
        if first_in_queue is not entry:
            break
        error = _try_to_send(ledger, entry).attempt.error
        if error is None:
            return "sent", None
    return "pending", error


class _SendResult(NamedTuple):
    attempt: SendAttempt
    timed_out: bool


def _try_to_send(ledger: Ledger, entry: OutboxEntry) -> _SendResult:
    """Post a message once, and record the attempt."""
    # This imports requests, which those who only read the outbox do not need.
    from forge_dagster.services.webhook import post

    started = now()
    timed_out = False
    try:
        error = post(entry.message.webhook, entry.body, TIMEOUT)
    except TimeoutError:
        error = f"The receiver did not answer within {TIMEOUT} seconds."
        timed_out = True
    attempt = SendAttempt(entry.message.id, started, error)
    ledger.record_attempt(attempt)
    return _SendResult(attempt, timed_out)
