"""Runs the commands of the generated workflows on real repositories."""

import pytest
from projects import Scratch
from ruamel.yaml import YAML


def scripts(project, host):
    """The shell scripts of the diff job and the release job."""
    if host == "github":
        jobs = YAML().load(project.root / ".github/workflows/forge.yml")["jobs"]
        return [jobs[name]["steps"][0]["run"] for name in ("diff", "release")]
    jobs = YAML().load(project.root / ".gitlab-ci.yml")
    return ["\n".join(jobs[name]["script"]) for name in ("forge-diff", "forge-release")]


@pytest.mark.parametrize("host", ["github", "gitlab"])
def test_the_jobs_go_on_when_a_deleted_name_comes_back_as_a_folder_or_the_reverse(tmp_path, host):
    origin, production, runner = (Scratch(tmp_path / name) for name in ("origin", "production", "runner"))
    origin.write({"forge.yaml": "name: t\nmainline: develop", "transforms/one.sql": "SELECT 1 AS a"})
    origin.git("init", "-q", "-b", "develop")
    origin.forge("init", ".", "--ci", host)
    origin.commit()
    origin.git("branch", "fix")
    origin.git("tag", "approved")
    origin.git("clone", "-q", ".", str(production.root))
    production.git("tag", "not-pushed")
    diff, release = scripts(origin, host)

    def run(script, branch=""):
        names = {"BRANCH": branch, "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": branch}
        runner.shell("bash", "-ec", script, env={"FORGE_PROJECT": str(production.root), **names})

    origin.git("branch", "-D", "fix")
    origin.git("tag", "-d", "approved")
    origin.switch("fix/x", new=True).write({"transforms/one.sql": "SELECT 2 AS a"}).commit()
    origin.git("tag", "approved/123-bo")
    run(diff, "fix/x")
    assert "fix/x" in (runner.root / "report.md").read_text()

    origin.switch("develop").git("merge", "fix/x")
    origin.git("branch", "-m", "fix/x", "fix")
    run(release)
    assert production.value("FROM one") == 2
    assert "not-pushed" in production.git("tag").stdout
