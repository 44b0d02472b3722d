"""Tells whether a stored check result is still valid. A build with nothing to do imports this, so it stays light."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from forge_dagster.core.tables import TableState
from forge_dagster.store.records import CheckResult, now


@dataclass(frozen=True)
class CheckNode:
    """An expectation's fingerprint, the other table that it looks at, if any, and a digest of what its sample masks.

    `method` is set for a kind of check whose verdicts a release has corrected. Verdicts by another method do not stand.
    """

    name: str
    digest: str
    aborts: bool
    referenced_table: str | None = None
    masks: str | None = None
    method: str | None = None


def check_basis(check: CheckNode, states: Mapping[str, TableState]) -> dict[str, str | None]:
    """What a verdict depends on, besides the checked rows and the clock."""
    referred = states.get(check.referenced_table) if check.referenced_table else None
    found = {"expectation": check.digest, "referred": referred.version if referred else None, "masks": check.masks}
    return found | {"method": check.method} if check.method else found


def is_still_valid(result: CheckResult, check: CheckNode, states: Mapping[str, TableState]) -> bool:
    """Whether a verdict still applies to the rows that it was made on."""
    expired = result.expires_at is not None and datetime.fromisoformat(result.expires_at) < now()
    return result.basis == check_basis(check, states) and not expired
