import hashlib
import json
from pathlib import Path

import pytest
from projects import SHOP, TOTAL, Scratch

from forge_dagster import ForgeError
from forge_dagster.core.errors import ErrorCode

PEOPLE = ("ada", "bo", "cy", "eve")
REVIEW = "review: {signers: signers, approvers: [ada@x.org, bo@x.org], mergers: [cy@x.org]}\n"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = Scratch(tmp_path_factory.mktemp("keys"))
    for name in PEOPLE:
        folder.shell("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name)
    return folder.root


class Team(Scratch):
    def by(self, name, key=None, signs=True):
        settings = {"user.email": f"{name}@x.org", "user.signingkey": str(self.keys / (key or name))}
        for setting, value in {**settings, "gpg.format": "ssh", "commit.gpgsign": str(signs)}.items():
            self.git("config", setting, value)
        return self

    def rate(self, number):
        self.write({"transforms/parameters.yaml": f"rate: {number}\n"}).commit()
        return self

    def refuses(self, command, said, *arguments, code=ErrorCode.REVIEW_REFUSED):
        with pytest.raises(ForgeError, match=said) as raised:
            getattr(self.project, command)(*arguments)
        assert raised.value.code is code


@pytest.fixture(scope="module")
def original_team(tmp_path_factory, keys):
    team = Team(tmp_path_factory.mktemp("team")).write(SHOP)
    team.keys = keys
    team.write({"signers": "".join(f"{name}@x.org {(keys / f'{name}.pub').read_text()}" for name in PEOPLE)})
    team.edit("forge.yaml", "sources:", f"{REVIEW}sources:").release()
    return team.switch("trial", new=True).by("ada").rate(2).switch("main")


@pytest.fixture
def team(original_team, keys, tmp_path):
    """Ada has a change on the branch trial, and the mainline is checked out."""
    team = original_team.copy_to(tmp_path / "project")
    team.keys = keys
    return team


def test_a_tag_named_approved_does_not_block_approvals(team):
    team.git("tag", "approved")
    tag = team.by("bo").project.approve("trial").tag
    assert tag.startswith("approved-")
    assert team.by("cy").project.merge("trial").approver == "bo@x.org"


@pytest.mark.slow
def test_an_approval_signs_commit_and_report_and_travels(team, tmp_path):
    done = team.by("bo").forge("approve", "trial")
    assert "rate" in done.stdout
    [tag] = team.git("tag").stdout.split()
    report = team.forge("diff", "trial", "--json").stdout
    assert f"Report: sha256:{hashlib.sha256(report.encode()).hexdigest()}" in team.git("cat-file", "tag", tag).stdout
    team.git("-c", "gpg.ssh.allowedSignersFile=signers", "verify-tag", tag)
    assert Path(team.project.approve("trial").kept).read_text() == report
    team.git("clone", "-q", ".", str(tmp_path / "clone"))
    clone = Team(tmp_path / "clone")
    clone.keys = team.keys
    clone.git("config", "user.name", "Cy")
    assert json.loads(clone.by("cy").forge("merge", "trial", "--json").stdout)["approver"] == "bo@x.org"
    team.git("tag", "-d", tag)
    team.git("pull", "-q", "--no-tags", "--ff-only", str(clone.root), "main")
    assert team.project.release().ok
    assert team.value(TOTAL) == 48


def test_who_may_approve(team):
    team.by("ada").refuses("approve", "ada@x.org is an author", "trial")
    team.by("eve").refuses("approve", "eve@x.org may not approve", "trial")
    team.by("bo", key="ada").refuses("approve", "not signed with a key of bo@x.org", "trial")
    assert not team.by("bo").project.approve("trial", confirm=lambda _: False).ok
    assert not team.git("tag").stdout
    team.refuses("approve", "no commit that main lacks", "main")
    team.switch("trial").by("ada").git("commit", "-q", "--allow-empty", "-m", "Pair\n\nCo-authored-by: Bo <BO@x.org>")
    team.by("bo").refuses("approve", "bo@x.org is an author", "trial")


@pytest.mark.parametrize("how", [{"signs": False}, {"key": "bo"}])
def test_each_commit_must_be_signed_by_its_committer(team, how):
    team.switch("trial").by("ada", **how).rate(3).by("ada").rate(4)
    team.by("bo").refuses("approve", "not signed with an allowed key of ada@x.org", "trial")


def test_one_key_is_one_person(team):
    team.by("cy").edit("signers", "ada@x.org", "ada@x.org,bo@x.org")
    (team.root / ".forge").rename(team.root.parent / "old store")
    team.release().by("bo", key="ada").refuses("approve", "bo@x.org is an author", "trial")


def test_a_failing_change_cannot_be_approved(team):
    team.switch("trial").edit("transforms/sales.sql", "amount\n", "-amount AS amount\n").commit()
    assert "Build failed" in team.by("bo").forge("approve", "trial", status=1).stdout
    assert not team.git("tag").stdout


def test_a_merge_needs_its_right_and_an_approval_of_the_last_commit(team):
    team.by("cy").refuses("merge", "trial is not approved", "trial")
    team.by("bo").git("tag", "-s", "-m", "Just a tag", "approved/other", "trial")
    team.by("cy").refuses("merge", "no approval of commit", "trial")
    team.by("bo").project.approve("trial")
    team.refuses("merge", "bo@x.org may not merge", "trial")
    team.by("cy", key="eve").refuses("merge", "not signed with a key of cy@x.org", "trial")
    team.switch("trial").by("ada").rate(3).by("cy").refuses("merge", "has a later commit", "trial")
    team.by("bo").project.approve("trial")
    merged = team.by("cy").project.merge("trial")
    assert team.git("rev-parse", "main").stdout.strip() == merged.commit


def test_a_later_commit_that_was_only_fetched_voids_the_approval_too(team):
    team.by("bo").project.approve("trial")
    team.switch("trial").by("ada").rate(3).git("update-ref", "refs/remotes/origin/trial", "HEAD")
    team.git("reset", "-q", "--hard", "HEAD^")
    team.by("cy").refuses("merge", "origin/trial has commits that trial lacks", "trial")


def test_a_branch_cannot_grant_itself_rights(team):
    team.switch("trial").edit("forge.yaml", "bo@x.org], mergers: [cy", "eve@x.org], mergers: [ada").commit()
    team.by("eve").refuses("approve", "may not approve", "trial")
    assert [each.name for each in team.by("bo").project.approve("trial").report.access] == ["approvers", "mergers"]
    team.by("ada").refuses("merge", "may not merge", "trial")
    team.switch("main").git("merge", "-q", "trial")
    team.refuses("release", "did not come through forge merge")


def test_a_release_refuses_whatever_came_in_another_way(team):
    team.by("bo").project.approve("trial")
    good = team.by("cy").project.merge("trial").commit
    team.write({"transforms/parameters.yaml": "rate: 9\n"}).git("commit", "-qa", "--amend", "--no-edit")
    team.refuses("release", "holds more than the approved change")
    team.git("reset", "-q", "--hard", good)
    team.by("ada").git("commit", "-q", "--amend", "--no-edit")
    team.refuses("release", "ada@x.org may not merge")
    team.git("reset", "-q", "--hard", f"{good}^")
    team.git("commit", "-q", "--allow-empty", "-m", "Nothing of the project")
    stray = team.write({"transforms/extra.sql": "SELECT 1 AS one"}).commit()
    team.by("cy").project.merge("trial")
    team.refuses("release", f"Commit {stray[:8]} is not reviewed")
    team.git("reset", "-q", "--hard", f"{stray}^")
    team.project.merge("trial")
    assert team.project.release().ok
    team.refuses("release", "does not follow from the released commit", f"{good}^")


def test_a_rollback_does_not_lift_the_review(released_shop, keys):
    shop = released_shop.write({"signers": f"* {(keys / 'bo.pub').read_text()}"})
    shop.edit("forge.yaml", "sources:", f"{REVIEW}sources:").release().project.rollback()
    shop.edit("forge.yaml", REVIEW, "").write({"transforms/extra.sql": "SELECT 1 AS one"}).commit()
    assert "is not reviewed" in shop.forge("release", status=1).stderr


def test_without_review_anyone_but_an_author_approves(released_shop, keys):
    team = Team(released_shop.root)
    team.keys = keys
    team.switch("trial", new=True).rate(2).refuses("approve", "is an author", "trial")
    team.git("config", "user.email", "bo@x.org")
    team.refuses("approve", "no key to sign with", "trial", code=ErrorCode.GIT_FAILED)
    team.refuses("merge", "not approved", "trial")
    team.by("bo", key="missing").refuses("approve", "could not sign", "trial", code=ErrorCode.GIT_FAILED)
    team.by("bo").project.approve("trial")
    team.project.merge("trial")
    assert team.switch("main").project.release().ok


def test_a_protected_branch_is_trusted_in_place_of_approvals(shop, tmp_path):
    shop.edit("forge.yaml", "sources:", "review: {protected_branch: origin/main}\nsources:").commit()
    assert "does not know the protected branch" in shop.forge("release", status=1).stderr
    shop.git("init", "-q", "--bare", str(tmp_path / "host"))
    shop.git("remote", "add", "origin", str(tmp_path / "host"))
    shop.git("push", "-q", "origin", "main")
    shop.release()
    shop.write({"transforms/parameters.yaml": "rate: 2\n"}).commit()
    assert "not on the protected branch origin/main" in shop.forge("release", status=1).stderr
    assert "reviewed on its host" in shop.forge("approve", "main", status=1).stderr
    shop.git("push", "-q", "origin", "main")
    shop.git("reset", "-q", "--hard", "HEAD^")
    shop.forge("release", "origin/main")
    assert shop.value(TOTAL) == 48


@pytest.mark.parametrize(
    ("review", "said"),
    [
        ("{approvers: [a@x.org]}", "review takes signers, approvers and mergers"),
        ("{signers: lost, approvers: a@x.org, mergers: a@x.org}", "The project has no file lost"),
        ("{signers: signers, approvers: a@x.org, mergers: b@x.org}", "signers has no key for b@x.org"),
    ],
)
def test_a_review_that_nobody_could_pass_is_an_error(shop, review, said):
    shop.write({"signers": "# People\r\na@x.org ssh-ed25519 AAAAC3\r\n"}).edit(
        "forge.yaml", "sources:", f"review: {review}\nsources:"
    )
    [error] = shop.errors()
    assert error.startswith("forge.yaml:2: ")
    assert said in error


@pytest.mark.parametrize(
    ("host", "file", "schema"),
    [("github", ".github/workflows/forge.yml", "github-workflows"), ("gitlab", ".gitlab-ci.yml", "gitlab-ci")],
)
def test_the_workflows_meet_their_hosts_schemas(shop, host, file, schema):
    shop.git("init", "-q", "-b", "master")
    assert json.loads(shop.forge("init", ".", "--ci", host, "--json").stdout) == {"files": [file]}
    shop.shell("check-jsonschema", "--builtin-schema", f"vendor.{schema}", file)
    assert "release origin/master" in (shop.root / file).read_text()
    assert "already" in shop.forge("init", ".", "--ci", host, status=2).stderr


@pytest.mark.slow
def test_an_erasure_removes_only_the_approved_diffs_that_show_the_person(team):
    team.write({"data/people/2.csv": "id,name,town\n1,Ada,Bonn\n2,Bo,Überlingen\n3,Cy,Ulm\n"}).build()
    report = Path(team.by("bo").project.approve("trial").kept)
    assert "berlingen" in report.read_text()
    team.project.erase(source="people", where="id = 3", reason="Request")
    assert report.exists()
    team.project.erase(source="people", where="id = 2", reason="Request")
    assert not report.exists()
