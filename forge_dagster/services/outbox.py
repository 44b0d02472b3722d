"""Sends the messages that actions have stored. No build comes here."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ForgeError
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Decision, OutboxMessage, SendAttempt, now

#: The waits before the attempts of the command that stores a message, in seconds.
AT_ONCE = (0, 0.5, 2)
#: After those, each wait is twice the one before. The last of the attempts comes about a day after the first.
FIRST_WAIT, MOST_ATTEMPTS = timedelta(seconds=20), 15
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
        """`sent`, `pending`, or `failed` once it is no longer tried by itself."""
        if any(attempt.error is None for attempt in self.attempts):
            return "sent"
        return "failed" if len(self.attempts) >= MOST_ATTEMPTS else "pending"

    @property
    def receiver(self) -> str:
        return repr(self.message.webhook)

    @property
    def queue(self) -> str:
        """A receiver hears of one object in order, so a message waits for the earlier ones in its queue."""
        return repr((self.receiver, self.decision.dataset, self.decision.about["object"]))

    @property
    def due_at(self) -> datetime | None:
        if self.status != "pending":
            return None
        later = len(self.attempts) - len(AT_ONCE)
        return self.decision.decided_at if later < 0 else self.attempts[-1].at + FIRST_WAIT * 2**later

    @property
    def body(self) -> dict[str, Any]:
        decision = self.decision
        who = {"decided_by": decision.decided_by, "decided_at": decision.decided_at.isoformat()}
        return {
            "id": self.message.id,
            **self.message.body,
            "decision": decision.undoes or decision.id,
            **who,
            "reason": decision.reason,
        }

    def to_row(self) -> dict[str, Any]:
        """For `forge outbox` and forge.outbox."""
        last = self.attempts[-1] if self.attempts else None
        return {
            "id": self.message.id,
            "dataset": self.decision.dataset,
            "action": self.message.body["action"],
            "event": self.message.body["event"],
            "decision": self.body["decision"],
            "status": self.status,
            "attempts": len(self.attempts),
            "last_attempt_at": last and last.at.isoformat(),
            "next_attempt_at": self.due_at and self.due_at.isoformat(),
            "error": last.error if last and self.status != "sent" else None,
        }


def read_outbox(ledger: Ledger, until: datetime | None = None) -> list[OutboxEntry]:
    """In the order of their decisions."""
    decisions = {each.id: each for each in ledger.decisions() if until is None or each.decided_at <= until}
    attempts: dict[str, list[SendAttempt]] = {}
    for attempt in (each for each in ledger.attempts() if until is None or each.at <= until):
        attempts.setdefault(attempt.message, []).append(attempt)
    known = (each for each in ledger.messages() if each.decision in decisions)
    return [OutboxEntry(each, decisions[each.decision], attempts.get(each.id, [])) for each in known]


def send(workspace: Workspace, force: bool = False, seconds: float = math.inf) -> list[OutboxEntry]:
    """Try the messages that are due, or with `force` all that are not sent. Returns those as they then stand.

    No attempt but the first starts after this many `seconds`. The rest stay due for the next call. So do the other
    messages to a receiver that has just run out of time, unless they are forced.
    """
    if not workspace.is_production:
        raise ForgeError("Messages are sent from the mainline only.", hint=f"Switch to {workspace.mainline}.")
    deadline, ledger = time.monotonic() + seconds, workspace.store.ledger
    tried: list[OutboxEntry] = []
    held_queues, silent_receivers = set(), set()
    for posting in _in_turn(read_outbox(ledger)):
        if tried and time.monotonic() >= deadline:
            break
        is_due = posting.due_at is not None and posting.due_at <= now() and posting.receiver not in silent_receivers
        if posting.queue not in held_queues and (force or is_due):
            attempt = _attempt(ledger, posting)
            tried.append(replace(posting, attempts=[*posting.attempts, attempt]))
            if attempt.error is None:
                continue
            if attempt.error == _timeout_error():
                silent_receivers.add(posting.receiver)
        held_queues.add(posting.queue)
    return sorted(tried, key=lambda posting: posting.decision.id)


def _in_turn(everything: list[OutboxEntry]) -> list[OutboxEntry]:
    """The unsent messages, first those of the receiver that was tried longest ago, so that none keeps the others out.

    Each receiver's stay in the order of their decisions.
    """
    last_tried: dict[str, float] = defaultdict(float)
    for posting in everything:
        for attempt in posting.attempts:
            last_tried[posting.receiver] = max(last_tried[posting.receiver], attempt.at.timestamp())
    unsent = (posting for posting in everything if posting.status != "sent")
    return sorted(unsent, key=lambda posting: last_tried[posting.receiver])


def send_now(workspace: Workspace, message: OutboxMessage) -> tuple[str, str | None]:
    """The status of a new message, and why it is not sent."""
    ledger, error = workspace.store.ledger, "An earlier message about this object is not sent yet."
    for wait in AT_ONCE:
        time.sleep(wait)
        everything = read_outbox(ledger)
        [posting] = (each for each in everything if each.message.id == message.id)
        if posting.status == "sent":
            return "sent", None
        first = next(each for each in everything if each.status != "sent" and each.queue == posting.queue)
        if first is not posting:
            break
        if (error := _attempt(ledger, posting).error or "") == "":
            return "sent", None
    return "pending", error


def _attempt(ledger: Ledger, posting: OutboxEntry) -> SendAttempt:
    from forge_dagster.services.webhook import post

    started = now()
    try:
        error = post(posting.message.webhook, posting.body, TIMEOUT)
    except TimeoutError:
        error = _timeout_error()
    attempt = SendAttempt(posting.message.id, started, error)
    ledger.record_attempt(attempt)
    return attempt


def _timeout_error() -> str:
    return f"The receiver did not answer within {TIMEOUT} seconds."
