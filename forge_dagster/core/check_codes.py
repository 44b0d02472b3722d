"""How the check of an expectation ended. Code decides by this, never by the sentence in a result's `detail`."""

from enum import StrEnum


class CheckCode(StrEnum):
    """The kind of a check's result. The values are public and stored, so they never change."""

    PASSED = "passed"
    #: Some rows break the expectation. The result's `failing_rows` counts them.
    FAILING_ROWS = "failing_rows"
    #: The dataset breaks it as a whole, as when a mean is out of bounds. No single row is to blame.
    FAILING_DATASET = "failing_dataset"
    #: It could not be checked, because the table that it refers to is not built. The field `table` names that.
    MISSING_REFERENCE = "missing_reference"
    #: It could not be checked, because that raised an error. The field `error` holds the error's code.
    ERROR = "error"

    @property
    def is_violation(self) -> bool:
        """Whether the check ran, and found that the data breaks the expectation."""
        return self in (CheckCode.FAILING_ROWS, CheckCode.FAILING_DATASET)


def code_of_first_release(passed: bool, failing_rows: int, detail: str) -> CheckCode:
    """Recover the code of a result that the first release stored, which has only the sentence."""
    if passed:
        return CheckCode.PASSED
    if detail.startswith("This could not be checked: "):
        return CheckCode.ERROR
    if detail.startswith("This could not be checked, because "):
        return CheckCode.MISSING_REFERENCE
    return CheckCode.FAILING_ROWS if failing_rows else CheckCode.FAILING_DATASET
