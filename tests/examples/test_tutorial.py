import re

from projects import REPOSITORY


def test_the_tutorial_runs_as_written_and_ends_as_shown(scratch):
    text = (REPOSITORY / "docs/tutorial.md").read_text()
    done = scratch.shell("sh", "-ec", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)))
    [shown] = re.findall(r"```csv\n(.*?)```", text, re.DOTALL)
    assert done.stdout.endswith(shown)
    assert "Staged data rejected by range_total" in done.stderr
