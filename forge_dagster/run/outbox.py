"""Sends the messages that actions have stored. No build comes here."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from forge_dagster.errors import ForgeError
from forge_dagster.run.workspace import Workspace
from forge_dagster.specs.consumers import is_web_address
from forge_dagster.store.ledger import Ledger
from forge_dagster.store.records import Attempt, Decision, Message, now
from forge_dagster.version import __version__

#: The waits before the attempts of the command that stores a message, in seconds.
AT_ONCE = (0, 0.5, 2)
#: After those, each wait is twice the one before. The last of the attempts comes about a day after the first.
FIRST_WAIT, MOST_ATTEMPTS = timedelta(seconds=20), 15
TIMEOUT = 10


@dataclass(frozen=True)
class Posting:
    """A message with its decision and all attempts to send it."""

    message: Message
    decision: Decision
    attempts: list[Attempt]

    @property
    def status(self) -> str:
        """`sent`, `pending`, or `failed` once it is no longer tried by itself."""
        if any(attempt.error is None for attempt in self.attempts):
            return "sent"
        return "failed" if len(self.attempts) >= MOST_ATTEMPTS else "pending"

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


def postings(ledger: Ledger, until: datetime | None = None) -> list[Posting]:
    """In the order of their decisions."""
    decisions = {each.id: each for each in ledger.decisions() if until is None or each.decided_at <= until}
    attempts: dict[str, list[Attempt]] = {}
    for attempt in (each for each in ledger.attempts() if until is None or each.at <= until):
        attempts.setdefault(attempt.message, []).append(attempt)
    known = (each for each in ledger.messages() if each.decision in decisions)
    return [Posting(each, decisions[each.decision], attempts.get(each.id, [])) for each in known]


def send(workspace: Workspace, force: bool = False) -> list[Posting]:
    """Try the messages that are due, or with `force` all that are not sent. Returns those as they then stand."""
    if not workspace.is_production:
        raise ForgeError("Messages are sent from the mainline only.", hint=f"Switch to {workspace.mainline}.")
    ledger, tried = workspace.store.ledger, []
    for posting in _sendable(ledger):
        if force or (posting.due_at and posting.due_at <= now()):
            tried.append(posting.message.id)
            _attempt(ledger, posting)
    return [posting for posting in postings(ledger) if posting.message.id in tried]


def send_now(workspace: Workspace, message: Message) -> tuple[str, str | None]:
    """The status of a new message, and why it is not sent."""
    ledger, error = workspace.store.ledger, "An earlier message about this object is not sent yet."
    for wait in AT_ONCE:
        time.sleep(wait)
        posting = next((each for each in _sendable(ledger) if each.message.id == message.id), None)
        if posting is None:
            break
        if (error := _attempt(ledger, posting).error or "") == "":
            return "sent", None
    return "pending", error


def _sendable(ledger: Ledger) -> Iterator[Posting]:
    """A receiver hears of one object in order, so a message waits for the one before it.

    One that the caller sends meanwhile lets the next through.
    """
    waiting: dict[str, str] = {}
    for posting in (each for each in postings(ledger) if each.status != "sent"):
        line = repr((posting.message.webhook, posting.decision.dataset, posting.decision.about["object"]))
        if line not in waiting or any(each.error is None for each in ledger.attempts(waiting[line])):
            waiting[line] = posting.message.id
            yield posting


def _attempt(ledger: Ledger, posting: Posting) -> Attempt:
    attempt = Attempt(posting.message.id, now(), _post(posting))
    ledger.note_attempt(attempt)
    return attempt


def _post(posting: Posting) -> str | None:
    """Returns what went wrong, in words that hold no secret. A redirect is not followed."""
    import requests

    webhook = posting.message.webhook
    for variable in (webhook[key] for key in ("url_env", "token_env") if key in webhook):
        if not os.environ.get(variable):
            return f"The environment variable {variable} is not set."
    url = webhook.get("url") or os.environ[webhook["url_env"]]
    if not is_web_address(url):
        return f"The environment variable {webhook['url_env']} holds no web address."
    headers = {"Idempotency-Key": posting.message.id, "User-Agent": f"forge/{__version__}"}
    if "token_env" in webhook:
        headers["Authorization"] = f"Bearer {os.environ[webhook['token_env']].strip()}"
    try:
        with requests.post(
            url, json=posting.body, headers=headers, timeout=TIMEOUT, allow_redirects=False, stream=True
        ) as answer:
            return None if 200 <= answer.status_code < 300 else f"The receiver answered {answer.status_code}."
    except requests.Timeout:
        return f"The receiver did not answer within {TIMEOUT} seconds."
    except (requests.RequestException, ValueError) as error:
        return f"The receiver could not be reached ({type(error).__name__})."
