"""Tells whether a stored check result is still valid. A build with nothing to do imports this, so it stays light."""

from dataclasses import dataclass
from datetime import datetime

from forge_dagster.core.tables import States
from forge_dagster.store.records import CheckResult, now


@dataclass(frozen=True)
class CheckNode:
    """An expectation's entry in the manifest: enough to tell whether it has to be checked again."""

    name: str
    #: A digest of what it requires, and of its severity.
    digest: str
    #: Whether a failure keeps the dataset from being published.
    aborts: bool
    #: The other table that it reads, if any.
    referenced_table: str | None = None
    #: A digest of the markings that decide what its result may show. None if there are none.
    masks: str | None = None
    #: Set once a release has corrected how this kind is checked. Results of another method are not reused.
    method: str | None = None


def check_basis(check: CheckNode, states: States) -> dict[str, str | None]:
    """Return all that a check's result depends on, besides the checked rows and the clock. The keys are stored."""
    referenced = states.get(check.referenced_table) if check.referenced_table else None
    basis = {"expectation": check.digest, "referred": referenced.version if referenced else None, "masks": check.masks}
    if check.method:
        basis["method"] = check.method
    return basis


def is_still_valid(result: CheckResult, check: CheckNode, states: States) -> bool:
    """Return whether checking the same rows again would give the same result."""
    has_expired = result.expires_at is not None and datetime.fromisoformat(result.expires_at) < now()
    return result.basis == check_basis(check, states) and not has_expired
