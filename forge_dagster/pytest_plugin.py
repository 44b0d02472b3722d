"""Collects the unit tests in a FORGE project's YAML files as pytest items."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from forge_dagster.errors import ForgeError
from forge_dagster.plan.files import CONFIG

if TYPE_CHECKING:
    from forge_dagster.specs.dataset import UnitTest
    from forge_dagster.steps.base import Transform
    from forge_dagster.testing.runner import Bench

_BENCHES = pytest.StashKey["dict[Path, Bench | ForgeError]"]()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix in (".yaml", ".yml"):
        for folder in file_path.parents:
            if folder.name == "transforms" and (folder.parent / CONFIG).is_file():
                return DatasetFile.from_parent(parent, path=file_path, root=folder.parent)
    return None


class DatasetFile(pytest.File):
    def __init__(self, *, root: Path, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.root = root

    def collect(self) -> Iterator[pytest.Item]:
        from forge_dagster.run.workspace import Workspace
        from forge_dagster.testing.runner import open_bench, unit_tests

        benches = self.config.stash.setdefault(_BENCHES, {})
        if self.root not in benches:
            stack = ExitStack()
            self.config.add_cleanup(stack.close)
            try:
                benches[self.root] = stack.enter_context(open_bench(Workspace.open(self.root).editing.compile()))
            except ForgeError as error:
                benches[self.root] = error
                raise self.CollectError(str(error)) from None
        if isinstance(bench := benches[self.root], ForgeError):
            return
        for step, test in unit_tests(bench.plan):
            if self.root / test.at().file == self.path:
                yield UnitTestItem.from_parent(self, name=test.name, bench=bench, step=step, test=test)


class UnitTestItem(pytest.Item):
    def __init__(self, *, bench: "Bench", step: "Transform", test: "UnitTest", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._bench, self._step, self._test = bench, step, test

    def runtest(self) -> None:
        result = self._bench.run(self._step, self._test)
        if not result.passed:
            pytest.fail(f"{result.place}\n{result.message}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self._test.at().line or 1) - 1, f"{self._step.name}: {self.name}"
