"""What `forge test` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TestResult:
    """`message` says why it failed."""

    __test__ = False

    dataset: str
    name: str
    place: str
    passed: bool
    message: str


@dataclass(frozen=True)
class TestReport:
    """`untested` names the transforms without a test."""

    __test__ = False

    tests: tuple[TestResult, ...]
    untested: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(test.passed for test in self.tests)
