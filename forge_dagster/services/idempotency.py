"""Lets a caller repeat a request whose answer it has missed, without acting twice.

The decision stores a *stamp* in its `about`. So the two are committed together, and the check for another decision at
the same moment covers two copies of one request as well.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import InvalidError
from forge_dagster.store.records import Decision

_KEY, _CONTENT = "request_key", "request_content"


def request_stamp(caller: str, idempotency_key: str, content: object) -> dict[str, str]:
    """Return the stamp of a request. Its content may be marked, and cannot be guessed without the key."""
    return {_KEY: digest(caller, idempotency_key), _CONTENT: digest(caller, idempotency_key, content)}


def find_repeated(decisions: Sequence[Decision], stamp: Mapping[str, Any]) -> Decision | None:
    """Return the decision that a request with this stamp has made. Raise if its key was used for another request."""
    earlier = next((each for each in decisions if each.about.get(_KEY) == stamp[_KEY]), None)
    if earlier and earlier.about[_CONTENT] != stamp[_CONTENT]:
        message = "This Idempotency-Key was used for another request."
        raise InvalidError(message, hint="Give each its own.", fields={"field": "Idempotency-Key"})
    return earlier
