import re

import pytest
from projects import REPOSITORY


@pytest.mark.slow
def test_the_tutorial_runs_as_written_and_ends_as_shown(scratch):
    text = (REPOSITORY / "docs/tutorial.md").read_text()
    done = scratch.shell("sh", "-ec", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)))
    [shown] = re.findall(r"```csv\n(.*?)```", text, re.DOTALL)
    assert done.stdout.endswith(shown)
    assert "Staged data rejected by range_total" in done.stderr


@pytest.mark.slow
def test_the_walk_through_a_review_runs_as_written(scratch):
    text = (REPOSITORY / "docs/review.md").read_text()
    done = scratch.shell("sh", "-ec", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)))
    assert re.search(r"3 +back to 1, in force .* cy@example.org +Sales was not told", done.stdout)
    assert "Switzerland" in (scratch.root / "acme/report.html").read_text()
