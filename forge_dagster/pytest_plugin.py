"""Collects the unit tests in a FORGE project's YAML files as pytest items."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.project_files import CONFIG_FILE

if TYPE_CHECKING:
    from forge_dagster.pipeline.dataset_spec import UnitTest
    from forge_dagster.pipeline.step import Transform
    from forge_dagster.transforms.unit_tests.runner import UnitTestRunner

_BENCHES = pytest.StashKey["dict[Path, UnitTestRunner | ForgeError]"]()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix in (".yaml", ".yml"):
        for folder in file_path.parents:
            if folder.name == "transforms" and (folder.parent / CONFIG_FILE).is_file():
                return DatasetFile.from_parent(parent, path=file_path, root=folder.parent)
    return None


class DatasetFile(pytest.File):
    def __init__(self, *, root: Path, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.root = root

    def collect(self) -> Iterator[pytest.Item]:
        from forge_dagster.build.workspace import Workspace
        from forge_dagster.transforms.unit_tests.runner import open_test_runner, unit_tests

        benches = self.config.stash.setdefault(_BENCHES, {})
        if self.root not in benches:
            stack = ExitStack()
            self.config.add_cleanup(stack.close)
            try:
                benches[self.root] = stack.enter_context(
                    open_test_runner(Workspace.open(self.root).with_working_tree.compile())
                )
            except ForgeError as error:
                benches[self.root] = error
                raise self.CollectError(str(error)) from None
        if isinstance(bench := benches[self.root], ForgeError):
            return
        for step, test in unit_tests(bench.compiled):
            if self.root / test.at().file == self.path:
                yield UnitTestItem.from_parent(self, name=test.name, bench=bench, step=step, test=test)


class UnitTestItem(pytest.Item):
    def __init__(self, *, bench: "UnitTestRunner", step: "Transform", test: "UnitTest", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._bench, self._step, self._test = bench, step, test

    def runtest(self) -> None:
        result = self._bench.run(self._step, self._test)
        if not result.passed:
            pytest.fail(f"{result.place}\n{result.message}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self._test.at().line or 1) - 1, f"{self._step.name}: {self.name}"
