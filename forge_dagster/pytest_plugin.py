"""Collects the unit tests in a FORGE project's YAML files as pytest items.

pytest loads this module for every project on the machine, so the rest of FORGE is imported only when it is needed.
"""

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

#: The runner of each project, by its folder. None stands for a project that is invalid.
_RUNNERS = pytest.StashKey["dict[Path, UnitTestRunner | None]"]()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix in (".yaml", ".yml"):
        for folder in file_path.parents:
            if folder.name == "transforms" and (folder.parent / CONFIG_FILE).is_file():
                return DatasetFile.from_parent(parent, path=file_path, root=folder.parent)
    return None


class DatasetFile(pytest.File):
    """A YAML file below a project's transforms/."""

    def __init__(self, *, root: Path, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.root = root

    def collect(self) -> Iterator[pytest.Item]:
        from forge_dagster.transforms.unit_tests.runner import unit_tests

        runner = self._project_runner()
        if runner is None:
            return
        for step, test in unit_tests(runner.compiled):
            if self.root / test.at().file == self.path:
                yield UnitTestItem.from_parent(self, name=test.name, runner=runner, step=step, test=test)

    def _project_runner(self) -> "UnitTestRunner | None":
        """Return the runner that all files of the project share. An invalid project fails only its first file."""
        from forge_dagster.build.workspace import Workspace
        from forge_dagster.transforms.unit_tests.runner import open_test_runner

        runners = self.config.stash.setdefault(_RUNNERS, {})
        if self.root not in runners:
            cleanup = ExitStack()
            self.config.add_cleanup(cleanup.close)
            try:
                compiled = Workspace.open(self.root).with_working_tree.compile()
                runners[self.root] = cleanup.enter_context(open_test_runner(compiled))
            except ForgeError as error:
                runners[self.root] = None
                raise self.CollectError(str(error)) from None
        return runners[self.root]


class UnitTestItem(pytest.Item):
    """One unit test of a transform."""

    def __init__(self, *, runner: "UnitTestRunner", step: "Transform", test: "UnitTest", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._runner = runner
        self._step = step
        self._test = test

    def runtest(self) -> None:
        result = self._runner.run(self._step, self._test)
        if not result.passed:
            pytest.fail(f"{result.place}\n{result.message}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self._test.at().line or 1) - 1, f"{self._step.name}: {self.name}"
