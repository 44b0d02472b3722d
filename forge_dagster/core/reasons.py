"""Why a dataset is stale, or why a build did what it did with it.

A reason is data: a code, and the names that it is about. The sentence is made last, for people.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from forge_dagster.core.tables import FETCHED_SCHEME
from forge_dagster.core.wording import format_list


class ReasonCode(StrEnum):
    """The kind of a reason. The values are public and stored, so they never change."""

    # Why it has to be built
    NEVER_BUILT = "never_built"
    CODE_CHANGED = "code_changed"
    CORRECTION = "correction"
    NEW_FILES = "new_files"
    REFUSED_FILE_GONE = "refused_file_gone"
    PATH_CHANGED = "path_changed"
    NEW_DECISION = "new_decision"
    INPUTS_CHANGED = "inputs_changed"
    INPUTS_MAY_CHANGE = "inputs_may_change"
    RECORDS_CHANGED = "records_changed"
    VALID_TIME_PASSED = "valid_time_passed"
    FULL_BUILD_REQUESTED = "full_build_requested"

    # Why its expectations have to be checked again
    CHECKED_AGAIN = "checked_again"
    CHECK_REQUESTED = "check_requested"
    LAST_ATTEMPT_REJECTED = "last_attempt_rejected"
    EXPECTATIONS_CHANGED = "expectations_changed"
    CHECK_CORRECTED = "check_corrected"
    MARKINGS_CHANGED = "markings_changed"
    CHECK_EXPIRED = "check_expired"
    DOCUMENTATION_CHANGED = "documentation_changed"

    # What came of it
    UP_TO_DATE = "up_to_date"
    BUILT_IN_FULL = "built_in_full"
    RESULT_UNCHANGED = "result_unchanged"
    STILL_FAILING = "still_failing"
    FAILED = "failed"
    UNEXPECTED_FAILURE = "unexpected_failure"
    FILES_REFUSED = "files_refused"
    MAPPING_FAILED = "mapping_failed"
    INPUTS_MISSING = "inputs_missing"
    FILES_UNFINISHED = "files_unfinished"
    CATALOG_BEHIND = "catalog_behind"
    REMOVED = "removed"
    COMPACTED = "compacted"
    ROLLED_BACK = "rolled_back"

    #: From the first release, which stored only the sentence.
    UNCLASSIFIED = "unclassified"


#: A code that is missing here has its whole sentence in `detail`.
_SENTENCES = {
    ReasonCode.NEVER_BUILT: "never built",
    ReasonCode.CODE_CHANGED: "{names} changed",
    ReasonCode.REFUSED_FILE_GONE: "the refused file is gone",
    ReasonCode.PATH_CHANGED: "path changed",
    ReasonCode.NEW_DECISION: "a new decision",
    ReasonCode.INPUTS_CHANGED: "{names} changed",
    ReasonCode.INPUTS_MAY_CHANGE: "{names} may change",
    ReasonCode.RECORDS_CHANGED: "the records of {names} changed",
    ReasonCode.VALID_TIME_PASSED: "a valid time began or ended",
    ReasonCode.FULL_BUILD_REQUESTED: "a full build was asked for",
    ReasonCode.CHECKED_AGAIN: "checked again",
    ReasonCode.CHECK_REQUESTED: "a check was asked for",
    ReasonCode.LAST_ATTEMPT_REJECTED: "the last attempt was rejected",
    ReasonCode.EXPECTATIONS_CHANGED: "expectations changed",
    ReasonCode.CHECK_CORRECTED: "an earlier release of FORGE may have misjudged {names}",
    ReasonCode.MARKINGS_CHANGED: "markings changed",
    ReasonCode.CHECK_EXPIRED: "the result of {names} expired",
    ReasonCode.DOCUMENTATION_CHANGED: "descriptions or tags changed",
    ReasonCode.UP_TO_DATE: "up to date",
    ReasonCode.BUILT_IN_FULL: "in full because of {detail}",
    ReasonCode.RESULT_UNCHANGED: "the result is unchanged",
    ReasonCode.STILL_FAILING: "nothing changed since it failed",
    ReasonCode.UNEXPECTED_FAILURE: "it could not be built",
    ReasonCode.FILES_REFUSED: "its files could not be taken in",
    ReasonCode.MAPPING_FAILED: "its rows could not be mapped",
    ReasonCode.INPUTS_MISSING: "{names} has no valid state yet",
    ReasonCode.CATALOG_BEHIND: "its Iceberg table is behind",
    ReasonCode.REMOVED: "no longer in the project",
}
_SEPARATOR = "; "


@dataclass(frozen=True)
class Reason:
    """One reason. `names` are the tables, files, checks or parts of the code that it is about."""

    code: ReasonCode
    names: tuple[str, ...] = ()
    detail: str = ""

    def __str__(self) -> str:
        if self.code is ReasonCode.NEW_FILES:
            if all(name.startswith(FETCHED_SCHEME) for name in self.names):
                return "a new fetch" if len(self.names) == 1 else f"{len(self.names)} new fetches"
            noun = "file" if len(self.names) == 1 else "files"
            return f"new {noun} {format_list(self.names, 2)}"
        return _SENTENCES.get(self.code, "{detail}").format(names=format_list(self.names), detail=self.detail)

    def to_dict(self) -> dict[str, object]:
        """Return the form that JSON reports and the ledger use."""
        return {"code": self.code.value, "names": list(self.names), "detail": self.detail}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(ReasonCode(stored["code"]), tuple(stored["names"]), stored["detail"])


def describe(reasons: Iterable[Reason]) -> str:
    """Return the sentence for some reasons, such as "orders changed; the result is unchanged"."""
    reasons = list(reasons)
    if reasons and reasons[0].code is ReasonCode.CHECKED_AGAIN:
        return f"{reasons[0]}: {describe(reasons[1:])}"
    return _SEPARATOR.join(map(str, reasons))


def reasons_of_first_release(sentence: str) -> tuple[Reason, ...]:
    """Recover the reasons of a ledger entry that has only their sentence. `describe` gives the same sentence back."""
    unchanged = Reason(ReasonCode.RESULT_UNCHANGED)
    return tuple(
        unchanged if part == str(unchanged) else Reason(ReasonCode.UNCLASSIFIED, detail=part)
        for part in sentence.split(_SEPARATOR)
    )
