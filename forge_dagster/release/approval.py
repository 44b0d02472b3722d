"""`forge approve` and `forge merge`.

An approval is a signed Git tag on the approved commit, so it travels with the repository. Its message names the digest
of the diff report that the approver saw. The merge commit quotes the tag, so the history alone proves the review.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from forge_dagster.build.git import branch_tip, commit_of, contains, current_branch, git, run, try_git, user_email
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.release import commits
from forge_dagster.release.diff import diff
from forge_dagster.release.report import DiffReport
from forge_dagster.release.results import Approval, Merge
from forge_dagster.release.review_policy import ReviewPolicy, ReviewRefusedError, approval_header, quote_approval
from forge_dagster.release.signatures import SignedObject, require_signing_key, run_git_signed
from forge_dagster.store.records import PRODUCTION

_TAG_PREFIX = "approved"


@dataclass(frozen=True)
class _Proposal:
    """A branch that someone wants to approve or merge."""

    root: Path
    branch: str
    #: The branch's last commit.
    commit: str
    #: The mainline's last commit.
    base: str
    #: The address of whoever runs the command.
    person: str
    policy: ReviewPolicy


def approve(
    workspace: Workspace, branch: str, confirm: Callable[[DiffReport], bool], progress: Callable[[str], None]
) -> Approval:
    """Compute a branch's diff, and sign it if `confirm` agrees. `confirm` also sees a failing report."""
    proposal = _read_proposal(workspace, branch)
    proposal.policy.validate_approver(proposal.person, proposal.base, proposal.commit)
    require_signing_key(workspace.root)
    report = diff(workspace, branch, progress)
    if report.commit != proposal.commit:
        raise ForgeError(f"{branch} has moved meanwhile.", hint="Try again.", code=ErrorCode.COMMIT_CONFLICT)
    if not confirm(report) or not report.ok:
        return Approval(proposal.commit, proposal.person, report)

    store = workspace.on_branch(PRODUCTION).store
    sha256 = store.add_raw_bytes(report.to_json().encode())
    tag = _sign_tag(proposal, report, sha256)
    stored_at = store.warehouse.display_path(store.raw_file_path(sha256))
    return Approval(proposal.commit, proposal.person, report, tag, sha256, stored_at)


def merge(workspace: Workspace, branch: str) -> Merge:
    """Merge an approved branch into the mainline, which moves only if the merge commit would pass a release."""
    root, mainline = workspace.root, workspace.mainline
    proposal = _read_proposal(workspace, branch)
    proposal.policy.validate_merger(proposal.person)
    approval = _find_approval(proposal)
    merge_commit = _create_merge_commit(proposal, approval)
    proposal.policy.validate_merge(merge_commit)

    if branch_tip(root, mainline) != proposal.base:
        raise ForgeError(f"{mainline} has moved meanwhile.", hint="Try again.", code=ErrorCode.COMMIT_CONFLICT)
    if current_branch(root) == mainline:
        git(root, "merge", "--quiet", "--ff-only", "--no-verify-signatures", merge_commit)
    elif worktree := try_git(root, "for-each-ref", "--format=%(worktreepath)", f"refs/heads/{mainline}"):
        message = f"{mainline} is checked out in {worktree}."
        raise ForgeError(message, hint="Run forge merge there.", code=ErrorCode.GIT_FAILED)
    else:
        git(root, "branch", "--force", "--no-track", mainline, merge_commit)
    return Merge(merge_commit, mainline, approval.person("tagger"))


def _read_proposal(workspace: Workspace, branch: str) -> _Proposal:
    """Look up what approving and merging both need. Raises if the branch cannot be reviewed in this repository."""
    root, mainline = workspace.root, workspace.mainline
    commit = commits.require_commit(root, branch)
    base = commits.require_mainline(root, mainline)
    policy = ReviewPolicy.from_production(workspace)
    policy.require_local_review()
    for name, local in ((branch, commit), (mainline, base)):
        fetched = commit_of(root, f"refs/remotes/origin/{name}")
        if fetched and not contains(root, local, fetched):
            hint = f"Pull them into {name} first, or push it if it was rewritten here."
            raise ReviewRefusedError(f"origin/{name} has commits that {name} lacks.", hint=hint)
    if contains(root, base, commit):
        hint = "Commit the change on a branch."
        raise ReviewRefusedError(f"{branch} has no commit that {mainline} lacks.", hint=hint)
    if not user_email(root):
        hint = "Run git config user.email ADDRESS."
        raise ForgeError("Git does not know who you are.", hint=hint, code=ErrorCode.GIT_FAILED)
    [person] = re.findall("<(.*?)>", git(root, "var", "GIT_COMMITTER_IDENT"))
    return _Proposal(root, branch, commit, base, person, policy)


def _sign_tag(proposal: _Proposal, report: DiffReport, report_sha256: str) -> str:
    """Create the approval's tag and return its name. If the policy refuses the signature, the tag is taken back."""
    root, commit = proposal.root, proposal.commit
    tag = _tag_name(proposal)
    ref = f"refs/tags/{tag}"
    replaced_tag = try_git(root, "rev-parse", "--verify", "--quiet", ref)
    text = f"{approval_header(root)}\nAgainst: {report.against}\nReport: sha256:{report_sha256}\n\n{_summary(report)}"
    try:
        run_git_signed(root, "tag", "--sign", "--force", "--cleanup=verbatim", "--file=-", tag, commit, text=text)
        proposal.policy.validate_approval(_read_tag(root, ref), proposal.base, commit)
    except ForgeError:
        if replaced_tag:
            git(root, "update-ref", ref, replaced_tag)
        else:
            git(root, "update-ref", "-d", ref)
        raise
    return tag


def _tag_name(proposal: _Proposal) -> str:
    """Return `approved/COMMIT-PERSON`. Beside a tag named `approved` Git allows no such name, so a dash is used."""
    separator = "-" if try_git(proposal.root, "show-ref", "--verify", f"refs/tags/{_TAG_PREFIX}") else "/"
    person = re.sub(r"[^A-Za-z0-9]+", "-", proposal.person).strip("-")
    return f"{_TAG_PREFIX}{separator}{proposal.commit[:12]}-{person}"


def _summary(report: DiffReport) -> str:
    """Return a line of counts for each dataset. It has no values, since everyone can read Git's history for ever."""
    lines = []
    for dataset in report.datasets:
        counts = f"{dataset.added} added, {dataset.removed} removed, {dataset.changed} changed"
        schema = ", schema changed" if dataset.schema_changed else ""
        lines.append(f"{dataset.name}: {counts}{schema}\n")
    return "".join(lines) or "No dataset differs.\n"


def _read_tag(root: Path, ref: str) -> SignedObject:
    return SignedObject.tag(run(root, "cat-file", "tag", ref).stdout)


def _approval_tags(root: Path) -> dict[str, str]:
    """Return the commit of each annotated tag that is named like an approval, by ref."""
    patterns = f"refs/tags/{_TAG_PREFIX}/", f"refs/tags/{_TAG_PREFIX}-{'[0-9a-f]' * 12}-*"
    tags = {}
    for line in git(root, "for-each-ref", "--format=%(refname) %(*objectname)", *patterns).splitlines():
        ref, _, commit = line.partition(" ")
        if commit:
            tags[ref] = commit
    return tags


def _find_approval(proposal: _Proposal) -> SignedObject:
    """Return a valid approval of the branch's last commit, or raise an error that says why there is none."""
    root, branch = proposal.root, proposal.branch
    tags = _approval_tags(root)
    refusals = []
    for ref, commit in tags.items():
        if commit != proposal.commit:
            continue
        approval = _read_tag(root, ref)
        try:
            proposal.policy.validate_approval(approval, proposal.base, commit)
        except ForgeError as error:
            refusals.append(error)
        else:
            return approval
    if refusals:
        raise ReviewRefusedError(f"The approval of {branch} does not count. {refusals[0]}")

    hint = f"Have someone run forge approve {branch}, or fetch their tag."
    for commit in git(root, "rev-list", f"{proposal.base}..{proposal.commit}", "--").split():
        if commit in tags.values():
            raise ReviewRefusedError(f"{branch} was approved at {commit[:8]}, but has a later commit.", hint=hint)
    raise ReviewRefusedError(f"{branch} is not approved.", hint=hint)


def _create_merge_commit(proposal: _Proposal, approval: SignedObject) -> str:
    """Create the merge commit without moving any branch, and return its id. With `review:`, it is signed."""
    root, base, commit = proposal.root, proposal.base, proposal.commit
    subject = git(root, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")
    approver = approval.person("tagger")
    text = f"Merge {proposal.branch}: {subject}\n\nApproved by {approver}:\n\n{quote_approval(approval)}"
    command = ("commit-tree", "-p", base, "-p", commit, commits.merged_tree(root, base, commit))
    if proposal.policy.review:
        return run_git_signed(root, *command, "--gpg-sign", text=text)
    return git(root, *command, text=text)
