"""What `forge test` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TestResult:
    """The outcome of one unit test."""

    # This keeps pytest from collecting the class.
    __test__ = False

    dataset: str
    name: str
    #: Where the test is written, such as "transforms/sales.yaml:2".
    place: str
    passed: bool
    #: Why it failed. Empty if it passed.
    message: str


@dataclass(frozen=True)
class TestReport:
    """The outcomes of all unit tests that ran."""

    __test__ = False

    tests: tuple[TestResult, ...]
    #: The transforms that have no test.
    untested: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(test.passed for test in self.tests)
