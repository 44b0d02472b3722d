"""Who may approve and merge, and what makes a commit a reviewed one. Merging and releasing both ask here."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from forge_dagster.build.code_version import CodeVersion, unpack_release
from forge_dagster.build.declarations import read_config
from forge_dagster.build.git import git
from forge_dagster.build.workspace import Workspace
from forge_dagster.config.settings import Review
from forge_dagster.config.text import read_text
from forge_dagster.core.errors import Diagnostics, ErrorCode, ForgeError
from forge_dagster.core.wording import format_list
from forge_dagster.release import commits
from forge_dagster.release.diff import production_code
from forge_dagster.release.signatures import SignedObject

#: The most people that a hint lists.
_MAX_LISTED = 9


class ReviewRefusedError(ForgeError):
    """The rules of review do not allow this approval, merge or release."""

    default_code = ErrorCode.REVIEW_REFUSED


def approval_header(root: Path) -> str:
    """Return the first line of an approval. It keeps other signed tags, and those of other projects, from counting."""
    return f"FORGE approval for /{git(root, 'rev-parse', '--show-prefix')}\n"


def quote_approval(approval: SignedObject) -> str:
    """Return an approval and its signature as quoted lines, for the message of the merge commit."""
    lines = (approval.text + approval.signature).split("\n")[:-1]
    return "".join(f"> {line}\n" if line else ">\n" for line in lines)


def _unquote_approval(message: str) -> SignedObject:
    return SignedObject.tag("".join(re.findall(r"^> ?(.*\n)", message, re.MULTILINE)))


@dataclass(frozen=True)
class ReviewPolicy:
    """The rules of review. Each `validate_…` method raises ReviewRefusedError if they are not met."""

    root: Path
    #: The setting `review` in forge.yaml. Without it, anyone but an author may approve, and anyone may merge.
    review: Review | None
    #: The text of the file that lists the allowed SSH keys.
    signers: str | None

    @classmethod
    def from_production(cls, workspace: Workspace) -> Self:
        """Read the policy from production's code, so that a branch cannot grant itself any right.

        After a rollback to code without `review`, the policy of the newest release still holds.
        """
        with ExitStack() as stack:
            code = production_code(workspace, stack)
            review = _read_review_setting(code)
            releases = [release for release in workspace.store.ledger.releases() if not release.restores]
            if releases and not review:
                code = unpack_release(workspace.store, releases[-1])
                review = _read_review_setting(code)
            signers = read_text(code.folder, review.signers) if code and review and review.signers else None
        return cls(workspace.root, review, signers)

    def require_local_review(self) -> None:
        """Raise if changes are approved and merged on the Git host, and not with FORGE's commands."""
        if self.review and self.review.protected_branch:
            message = f"This project is reviewed on its host, which protects {self.review.protected_branch}."
            raise ReviewRefusedError(message, hint="Approve and merge the merge request there.")

    def validate_merger(self, person: str) -> None:
        if self.review and not _is_among(person, self.review.mergers):
            hint = f"The mergers are {format_list(self.review.mergers, _MAX_LISTED)}."
            raise ReviewRefusedError(f"{person} may not merge.", hint=hint, fields={"person": person})

    def validate_approver(self, person: str, base: str, commit: str, key: str | None = None) -> None:
        """Raise unless a person may approve the commits from `base` to `commit`.

        An author of any of them may not. With `review`, each must be signed by its committer.

        Args:
            key: The fingerprint of the approver's key. One key is one person, under whichever address.
        """
        if self.review and not _is_among(person, self.review.approvers):
            hint = f"The approvers are {format_list(self.review.approvers, _MAX_LISTED)}."
            raise ReviewRefusedError(f"{person} may not approve.", hint=hint, fields={"person": person})
        for commit_id in git(self.root, "rev-list", "--reverse", f"{base}..{commit}", "--").split():
            change = SignedObject.commit(self.root, commit_id)
            committer = change.person("committer")
            co_authors = re.findall(r"^co-authored-by:.*?<(.*?)>", change.message, re.MULTILINE | re.IGNORECASE)
            committer_key = change.verified_key(committer, self.signers)
            is_author = _is_among(person, [change.person("author"), committer, *co_authors])
            if is_author or (key and key == committer_key):
                raise ReviewRefusedError(
                    f"{person} is an author of commit {commit_id[:8]}.",
                    hint="Someone else must approve it.",
                    fields={"person": person, "commit": commit_id},
                )
            if self.review and not committer_key:
                raise ReviewRefusedError(
                    f"Commit {commit_id[:8]} is not signed with an allowed key of {committer}.",
                    hint=f"Its author can sign the change with git rebase --force-rebase --gpg-sign {base[:8]}.",
                    fields={"person": committer, "commit": commit_id},
                )

    def validate_approval(self, approval: SignedObject, base: str, commit: str) -> None:
        """Raise unless a tag is an approval of `commit`, signed by someone who may approve it."""
        person = approval.person("tagger")
        if approval.headers("object") != [commit] or not approval.message.startswith(approval_header(self.root)):
            raise ReviewRefusedError(f"There is no approval of commit {commit[:8]}.", fields={"commit": commit})
        key = self._require_signature(approval, person, "The approval")
        self.validate_approver(person, base, commit, key)

    def validate_merge(self, commit: str) -> None:
        """Raise unless a commit is a merge by `forge merge` that holds an approved change and nothing else."""
        merge = SignedObject.commit(self.root, commit)
        parents, person = merge.headers("parent"), merge.person("committer")
        approval = _unquote_approval(merge.message)
        if len(parents) != 2 or not approval.text:
            raise ReviewRefusedError("It did not come through forge merge.")
        self.validate_merger(person)
        if self.review:
            self._require_signature(merge, person, "The merge")
        base, approved = parents
        self.validate_approval(approval, base, approved)
        if merge.headers("tree") != [commits.merged_tree(self.root, base, approved)]:
            raise ReviewRefusedError("It holds more than the approved change.")

    def _require_signature(self, signed: SignedObject, person: str, subject: str) -> str:
        """Return the fingerprint of the person's key that signed an object. `subject` names the object in the error."""
        if key := signed.verified_key(person, self.signers):
            return key
        hint = f"The released {self.review.signers} lists the allowed ones." if self.review else ""
        message = f"{subject} is not signed with a key of {person}."
        raise ReviewRefusedError(message, hint=hint, fields={"person": person})


def _is_among(person: str, people: Sequence[str]) -> bool:
    return person.lower() in map(str.lower, people)


def _read_review_setting(code: CodeVersion | None) -> Review | None:
    if code is None:
        return None
    diagnostics = Diagnostics()
    config = read_config(code.folder, diagnostics)
    diagnostics.raise_if_errors()
    return config.review if config else None
