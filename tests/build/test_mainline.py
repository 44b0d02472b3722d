import shutil
import sys

import pytest
from projects import Scratch
from ruamel.yaml import YAML

from forge_dagster import ForgeError
from forge_dagster.config.early_settings import read_mainline

PRODUCTION = "main"


def start(folder, branch, settings=""):
    """A project of one row, with a first commit on this branch."""
    project = Scratch(folder).write({"forge.yaml": f"name: t\n{settings}", "transforms/one.sql": "SELECT 1 AS a"})
    project.git("init", "-q", "-b", branch)
    project.commit()
    return project


def clone(host, folder):
    host.git("clone", "-q", ".", str(folder))
    return Scratch(folder)


def change(project, number, settings=None):
    files = {} if settings is None else {"forge.yaml": f"name: t\n{settings}"}
    project.write({"transforms/one.sql": f"SELECT {number} AS a", **files}).commit()
    return project


def builds(project):
    return project.build().report.branch


@pytest.mark.parametrize(
    ("mainline", "other", "apart"), [("master", "main", "heads/main"), ("main", "master", "master")]
)
def test_no_fetch_or_checkout_changes_the_default(tmp_path, mainline, other, apart):
    host = start(tmp_path / "host", mainline)
    production = clone(host, tmp_path / "production")
    assert builds(production) == PRODUCTION
    change(host.switch(other, new=True), 2).git("branch", "-D", mainline)
    for command in (["fetch"], ["fetch", "--prune"], ["remote", "set-head", "origin", other]):
        production.git(*command)
        assert builds(production) == PRODUCTION
    assert builds(production.switch(other)) == apart
    assert (production.value("FROM one"), production.main.value("FROM one")) == (2, 1)
    assert builds(production.switch(mainline)) == PRODUCTION


def test_a_clone_with_only_remote_branches_keeps_its_mainline(tmp_path):
    host, job = start(tmp_path / "host", "master"), Scratch(tmp_path / "job")
    job.git("init", "-q", "-b", "unused")
    job.git("remote", "add", "origin", str(host.root))
    job.git("fetch")
    job.git("switch", "--detach", "origin/master")
    assert builds(job.main) == PRODUCTION
    change(host.switch("main", new=True), 2)
    job.git("fetch")
    with pytest.raises(ForgeError, match="is not on master"):
        job.project.release("origin/main")
    assert job.project.release().status == "released"


def unmarked(project):
    """As the first release left a clone: with a store, and with no record of which branch is the mainline."""
    for name in ("main", "master"):
        project.shell("sh", "-c", f"git config --unset-all branch.{name}.forgeDefaultMainline || true")
    return project


def refuses(project):
    with pytest.raises(ForgeError, match='Add the line "mainline: main" or "mainline: master"'):
        project.build()


@pytest.mark.parametrize("checked_out", ["main", "master"])
def test_two_local_branches_and_no_other_evidence_need_the_setting(tmp_path, checked_out):
    project = start(tmp_path, "main")
    project.git("branch", "master")
    refuses(project.switch(checked_out))
    assert builds(change(project, 2, f"mainline: {checked_out}")) == PRODUCTION


@pytest.mark.parametrize("has_data_branch", [True, False])
def test_a_side_branch_master_that_is_checked_out_at_an_upgrade_stays_one(tmp_path, has_data_branch):
    project = start(tmp_path, "main")
    project.build()
    change(project.switch("master", new=True), 2)
    if has_data_branch:
        project.build()
    assert (builds(unmarked(project)), project.main.value("FROM one")) == ("master", 1)
    assert builds(project.switch("main")) == PRODUCTION


def test_a_data_branch_tells_that_main_is_the_side_branch(tmp_path):
    project = start(tmp_path, "master")
    project.build()
    change(project.switch("main", new=True), 2).build()
    assert builds(unmarked(project)) == "heads/main"


@pytest.mark.parametrize("cloned", ["feat", "main"])
def test_a_new_clone_goes_by_the_hosts_default_branch(tmp_path, cloned):
    host = start(tmp_path / "host", "master")
    for name in ("feat", "main"):
        host.git("branch", name)
    host.git("clone", "-q", "-b", cloned, ".", str(tmp_path / "clone"))
    project = Scratch(tmp_path / "clone")
    assert builds(project) != PRODUCTION
    assert builds(project.switch("master")) == PRODUCTION


@pytest.mark.parametrize("knows_hosts_default", [True, False])
def test_a_main_that_was_fetched_before_an_upgrade_does_not_move_production(tmp_path, knows_hosts_default):
    host = start(tmp_path / "host", "master")
    production = clone(host, tmp_path / "production")
    production.build()
    host.git("branch", "main")
    production.git("fetch")
    if not knows_hosts_default:
        production.git("remote", "set-head", "origin", "--delete")
    assert builds(unmarked(production)) == PRODUCTION


def test_productions_commit_outweighs_an_outdated_default_of_the_host(tmp_path):
    host = start(tmp_path / "host", "master")
    production = clone(host, tmp_path / "production")
    change(host.switch("main", new=True), 2)
    production.git("fetch")
    production.git("remote", "set-head", "origin", "master")
    production.switch("main").main.build()
    assert builds(unmarked(production).switch("master")) == "master"


def test_evidence_that_disagrees_is_settled_by_the_setting_also_after_a_release(tmp_path):
    production = clone(start(tmp_path / "host", "master"), tmp_path / "production")
    production.project.release()
    production.git("branch", "main")
    refuses(unmarked(production))
    assert builds(production.main) == PRODUCTION
    assert builds(production.write({"forge.yaml": "name: t\nmainline: master"})) == PRODUCTION


@pytest.mark.parametrize("git_has_the_commit", [True, False])
def test_a_release_whose_archive_is_lost_can_be_rolled_back(tmp_path, git_has_the_commit):
    project = start(tmp_path, "develop", "mainline: develop").release()
    mainline = "trunk" if git_has_the_commit else "develop"
    change(project, 2, f"mainline: {mainline}").release().git("branch", "-M", mainline)
    store = project.project._workspace.store
    store.fetch_raw_file(store.ledger.current_release().archive).unlink()
    shutil.rmtree(store.cache_folder / "code")
    if not git_has_the_commit:
        shutil.rmtree(tmp_path / ".git")
        project.git("init", "-q", "-b", mainline)
    project.project.rollback()
    assert (builds(project), project.value("FROM one")) == (PRODUCTION, 1)


def test_the_default_follows_a_rename_to_main_and_no_other(tmp_path):
    project = start(tmp_path, "master")
    project.build()
    project.git("branch", "-m", "main")
    assert builds(project) == PRODUCTION
    project.git("branch", "-m", "trial")
    assert builds(project) == "trial"


def test_a_tag_is_never_the_mainline(tmp_path):
    project = change(start(tmp_path, "develop").switch("trial", new=True), 2)
    project.git("tag", "main", "develop")
    assert project.project.diff().against is None
    with pytest.raises(ForgeError, match=r"The mainline is main, but Git has no such branch.*mainline: develop"):
        project.project.merge("trial")


def test_the_setting_names_the_mainline_and_main_is_a_branch_like_any_other(tmp_path):
    project = start(tmp_path, "develop", "mainline: develop").release()
    change(project.switch("main", new=True), 2)
    assert [builds(Scratch(tmp_path, name)) for name in (None, "main", "develop")] == ["heads/main", "main", "main"]
    with pytest.raises(ForgeError, match="This is the branch main, and the mainline is develop"):
        project.project.release()
    project.switch("develop")
    assert [(each.name, each.added) for each in project.project.diff("main").datasets] == [("one", 1)]
    assert [(each.name, each.in_git) for each in project.project.branches()] == [("heads/main", True)]
    assert [Scratch(tmp_path, name).value("FROM one") for name in ("heads/main", "main")] == [2, 1]
    with pytest.raises(ForgeError, match="develop is production"):
        project.project.delete_branch("develop")


def test_a_branch_from_before_the_setting_does_not_build_production(tmp_path):
    project = change(start(tmp_path, "main").switch("develop", new=True), 2, "mainline: develop")
    assert builds(project) == PRODUCTION
    assert builds(project.switch("main")) == "heads/main"
    assert builds(change(project.switch("develop"), 3, "")) == "develop"
    assert builds(project.switch("main")) == PRODUCTION


@pytest.mark.parametrize("settings", ["", "mainline: main"])
def test_a_branch_cannot_make_itself_the_mainline_once_there_is_a_release(tmp_path, settings):
    project = change(start(tmp_path, "main", settings).release().switch("trial", new=True), 2, "mainline: trial")
    assert builds(project) == builds(Scratch(tmp_path, "trial")) == "trial"
    for commit in (None, "trial"):
        with pytest.raises(ForgeError, match=r"mainline: trial counts once it is released\. Release it from main"):
            project.project.release(commit)
    assert [each.name for each in project.project.diff().access] == ["mainline"]
    assert project.switch("main").value("FROM one") == 1


def test_a_release_changes_the_mainline_and_a_rollback_does_not(tmp_path):
    project = change(start(tmp_path, "master").release(), 2, "mainline: trunk")
    [warning] = project.project.release().warnings
    assert "the mainline is now trunk" in warning
    assert builds(project) == "master"
    assert builds(project.switch("trunk", new=True)) == PRODUCTION
    project.project.rollback()
    assert (builds(project), project.value("FROM one")) == (PRODUCTION, 1)


def test_a_mainline_that_was_renamed_first_is_released_by_naming_production(tmp_path):
    project = start(tmp_path, "main").release()
    project.git("branch", "-m", "trunk")
    with pytest.raises(ForgeError, match="forge release --branch main"):
        change(project, 2, "mainline: trunk").project.release()
    project.main.release()
    assert builds(project) == PRODUCTION


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("mainline: release/1.x  # for now", "release/1.x"),
        ("mainline: 'develop'\r\n", "develop"),
        ('"mainline":\n  develop', "develop"),
        ("{name: t, mainline: develop}", "develop"),
        ("mainline: 1.10", "1.10"),
        ("mainline: null", None),
        ("# mainline: develop", None),
        ("sources:\n  mainline: {path: a.csv}", None),
    ],
)
def test_the_setting_is_read_however_it_is_spelt(scratch, text, name):
    assert read_mainline(scratch.write({"forge.yaml": text}).root) == name


@pytest.mark.parametrize("name", ["origin/main", "HEAD", "a b", "a..b", "a.lock", "-a", "$(a)", "''", "[a]", "true"])
def test_a_name_that_is_no_branch_is_refused_with_its_line(tmp_path, name):
    project = start(tmp_path, "main", f"mainline: {name}")
    for each in (project, project.main):
        [error] = each.errors()
        assert error.startswith("forge.yaml:2: ")


def test_a_build_with_nothing_to_do_parses_no_yaml(tmp_path):
    project = start(tmp_path, "develop", "mainline: develop").release()
    project.build()
    script = "import sys, forge_dagster; print(forge_dagster.Project.open().build().branch, 'ruamel' in sys.modules)"
    assert project.shell(sys.executable, "-c", script).stdout.split() == [PRODUCTION, "False"]


@pytest.mark.parametrize(("branch", "declared"), [("develop", "develop"), ("1.0", "1.0"), ("master", None)])
def test_init_writes_the_repositorys_mainline(scratch, branch, declared):
    scratch.git("init", "-q", "-b", branch)
    scratch.forge("init", "acme", "--ci", "github")
    assert read_mainline(scratch.root / "acme") == declared
    workflow = YAML().load(scratch.root / ".github/workflows/forge.yml")
    assert workflow["on"]["push"]["branches"] == [branch]
    assert workflow["jobs"]["release"]["steps"][0]["run"].endswith(f" release origin/{branch}\n")


def test_init_writes_no_branch_name_that_a_shell_would_run(scratch):
    scratch.git("init", "-q", "-b", "a$(b)")
    assert "It releases from main" in scratch.forge("init", ".", "--ci", "gitlab").stdout
    assert "$(b)" not in (scratch.root / ".gitlab-ci.yml").read_text()
    assert read_mainline(scratch.root) is None


def test_init_on_a_feature_branch_takes_the_hosts_default_branch(tmp_path):
    project = clone(start(tmp_path / "host", "develop"), tmp_path / "clone").switch("trial", new=True)
    assert "mainline: develop" in project.forge("init", ".", "--ci", "gitlab").stdout
    assert '$CI_COMMIT_BRANCH == "develop"' in (project.root / ".gitlab-ci.yml").read_text()
    project.forge("init", "acme")
    assert read_mainline(project.root / "acme") == "develop"
