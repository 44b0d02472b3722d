"""`forge approve` and `forge merge`. An approval is a signed tag, so it travels with the repository."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from forge_dagster.build.git import ask, commit_of, contains, current_branch, git, run, tip, user
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ForgeError
from forge_dagster.release import commits
from forge_dagster.release.diff import diff
from forge_dagster.release.report import DiffReport
from forge_dagster.release.results import Approval, Merge
from forge_dagster.release.review_policy import ReviewPolicy, approval_header, quote_approval
from forge_dagster.release.signatures import SignedObject, require_signing_key, run_git_signed
from forge_dagster.store.records import PRODUCTION

_TAGS = "approved"


def _prepared(workspace: Workspace, branch: str) -> tuple[ReviewPolicy, str, str, str]:
    """The rights, who is at work, the mainline's commit and the branch's."""
    root, mainline = workspace.root, workspace.mainline
    commit, base = commits.require_commit(root, branch), commits.require_mainline(root, mainline)
    rights = ReviewPolicy.from_production(workspace)
    rights.require_local_review()
    for name, local in ((branch, commit), (mainline, base)):
        if (fetched := commit_of(root, f"refs/remotes/origin/{name}")) and not contains(root, local, fetched):
            hint = f"Pull them into {name} first, or push it if it was rewritten here."
            raise ForgeError(f"origin/{name} has commits that {name} lacks.", hint=hint)
    if contains(root, base, commit):
        raise ForgeError(f"{branch} has no commit that {mainline} lacks.", hint="Commit the change on a branch.")
    if not user(root):
        raise ForgeError("Git does not know who you are.", hint="Run git config user.email ADDRESS.")
    [person] = re.findall("<(.*?)>", git(root, "var", "GIT_COMMITTER_IDENT"))
    return rights, person, base, commit


def approve(
    workspace: Workspace, branch: str, confirm: Callable[[DiffReport], bool], progress: Callable[[str], None]
) -> Approval:
    """`confirm` sees the report, also one that cannot be approved."""
    root = workspace.root
    rights, person, base, commit = _prepared(workspace, branch)
    rights.validate_approver(person, base, commit)
    require_signing_key(root)
    report = diff(workspace, branch, progress)
    if report.commit != commit:
        raise ForgeError(f"{branch} has moved meanwhile.", hint="Try again.")
    approval = Approval(commit, person, report)
    if not confirm(report) or not report.ok:
        return approval
    store = workspace.on_branch(PRODUCTION).store
    sha256 = store.add_raw_bytes(report.to_json().encode())
    tag = _tag_name(root, commit, person)
    earlier = ask(root, "rev-parse", "--verify", "--quiet", f"refs/tags/{tag}")
    text = f"{approval_header(root)}\nAgainst: {report.against}\nReport: sha256:{sha256}\n\n{''.join(_summary(report))}"
    try:
        run_git_signed(root, "tag", "--sign", "--force", "--cleanup=verbatim", "--file=-", tag, commit, text=text)
        rights.validate_approval(_read(root, f"refs/tags/{tag}"), base, commit)
    except ForgeError:
        git(root, "update-ref", *([f"refs/tags/{tag}", earlier] if earlier else ["-d", f"refs/tags/{tag}"]))
        raise
    return replace(
        approval, tag=tag, report_sha256=sha256, kept=store.warehouse.display_path(store.raw_file_path(sha256))
    )


def _tag_name(root: Path, commit: str, person: str) -> str:
    """`approved/COMMIT-PERSON`. Git allows no such name beside a tag `approved`, and then a dash replaces the slash."""
    separator = "-" if ask(root, "show-ref", "--verify", f"refs/tags/{_TAGS}") else "/"
    return f"{_TAGS}{separator}{commit[:12]}-{re.sub(r'[^A-Za-z0-9]+', '-', person).strip('-')}"


def _summary(report: DiffReport) -> Iterator[str]:
    """Counts only, since Git's history is for ever and for everyone."""
    for each in report.datasets:
        schema = ", schema changed" if each.schema_changed else ""
        yield f"{each.name}: {each.added} added, {each.removed} removed, {each.changed} changed{schema}\n"
    yield "" if report.datasets else "No dataset differs.\n"


def _read(root: Path, ref: str) -> SignedObject:
    return SignedObject.tag(run(root, "cat-file", "tag", ref).stdout)


def _approval_of(rights: ReviewPolicy, branch: str, base: str, commit: str) -> SignedObject:
    root, refusals = rights.root, []
    patterns = f"refs/tags/{_TAGS}/", f"refs/tags/{_TAGS}-{'[0-9a-f]' * 12}-*"
    tags = git(root, "for-each-ref", "--format=%(refname) %(*objectname)", *patterns).splitlines()
    approved = {ref: target for ref, _, target in (line.partition(" ") for line in tags) if target}
    for approval in (_read(root, ref) for ref, target in approved.items() if target == commit):
        try:
            rights.validate_approval(approval, base, commit)
            return approval
        except ForgeError as error:
            refusals.append(str(error))
    if refusals:
        raise ForgeError(f"The approval of {branch} does not count. {refusals[0]}")
    own = git(root, "rev-list", f"{base}..{commit}", "--").split()
    voided = next((each for each in own if each in approved.values()), None)
    message = (
        f"{branch} was approved at {voided[:8]}, but has a later commit." if voided else f"{branch} is not approved."
    )
    raise ForgeError(message, hint=f"Have someone run forge approve {branch}, or fetch their tag.")


def merge(workspace: Workspace, branch: str) -> Merge:
    """The mainline moves only once the merge commit has passed what a release will ask of it."""
    root, into = workspace.root, workspace.mainline
    rights, person, base, commit = _prepared(workspace, branch)
    rights.validate_merger(person)
    approval = _approval_of(rights, branch, base, commit)
    subject = git(root, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")
    text = f"Merge {branch}: {subject}\n\nApproved by {approval.person('tagger')}:\n\n{quote_approval(approval)}"
    making = ("commit-tree", "-p", base, "-p", commit, commits.merged_tree(root, base, commit))
    made = run_git_signed(root, *making, "--gpg-sign", text=text) if rights.review else git(root, *making, text=text)
    rights.validate_merge(made)
    if tip(root, into) != base:
        raise ForgeError(f"{into} has moved meanwhile.", hint="Try again.")
    if current_branch(root) == into:
        git(root, "merge", "--quiet", "--ff-only", "--no-verify-signatures", made)
    elif elsewhere := ask(root, "for-each-ref", "--format=%(worktreepath)", f"refs/heads/{into}"):
        raise ForgeError(f"{into} is checked out in {elsewhere}.", hint="Run forge merge there.")
    else:
        git(root, "branch", "--force", "--no-track", into, made)
    return Merge(made, into, approval.person("tagger"))
