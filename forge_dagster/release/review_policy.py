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
from forge_dagster.core.errors import Diagnostics, ForgeError
from forge_dagster.core.wording import format_list
from forge_dagster.release import commits
from forge_dagster.release.diff import production_code
from forge_dagster.release.signatures import SignedObject


def approval_header(root: Path) -> str:
    """How an approval begins, so that no other signed tag passes for one, nor one for another project."""
    return f"FORGE approval for /{git(root, 'rev-parse', '--show-prefix')}\n"


def quote_approval(approval: SignedObject) -> str:
    """A merge commit carries its approval, so that the history alone proves the review."""
    return "".join(f"> {line}\n" if line else ">\n" for line in (approval.text + approval.signature).split("\n")[:-1])


def _unquoted(message: str) -> SignedObject:
    return SignedObject.tag("".join(re.findall(r"^> ?(.*\n)", message, re.MULTILINE)))


def _among(person: str, people: Sequence[str]) -> bool:
    return person.lower() in (each.lower() for each in people)


def _review_in(code: CodeVersion | None) -> Review | None:
    if code is None:
        return None
    diagnostics = Diagnostics()
    config = read_config(code.folder, diagnostics)
    diagnostics.raise_if_errors()
    return config.review if config else None


@dataclass(frozen=True)
class ReviewPolicy:
    """Without `review`, anyone but an author may approve, and anyone may merge. `signers` is the file's text."""

    root: Path
    review: Review | None
    signers: str | None

    @classmethod
    def from_production(cls, workspace: Workspace) -> Self:
        """Production's, so that a branch cannot grant itself any. Rolling back to before `review:` does not lift it."""
        with ExitStack() as stack:
            code = production_code(workspace, stack)
            made = [each for each in workspace.store.ledger.releases() if not each.restores]
            if made and not _review_in(code):
                code = unpack_release(workspace.store, made[-1])
            review = _review_in(code)
            return cls(
                workspace.root,
                review,
                read_text(code.folder, review.signers) if code and review and review.signers else None,
            )

    def require_local_review(self) -> None:
        if self.review and self.review.protected_branch:
            message = f"This project is reviewed on its host, which protects {self.review.protected_branch}."
            raise ForgeError(message, hint="Approve and merge the merge request there.")

    def validate_merger(self, person: str) -> None:
        if self.review and not _among(person, self.review.mergers):
            raise ForgeError(f"{person} may not merge.", hint=f"The mergers are {format_list(self.review.mergers, 9)}.")

    def validate_approver(self, person: str, base: str, commit: str, key: str | None = None) -> None:
        """Of the change from `base` to `commit`. One `key` is one person, under whichever address."""
        if self.review and not _among(person, self.review.approvers):
            raise ForgeError(
                f"{person} may not approve.", hint=f"The approvers are {format_list(self.review.approvers, 9)}."
            )
        for each in git(self.root, "rev-list", "--reverse", f"{base}..{commit}", "--").split():
            made = SignedObject.commit(self.root, each)
            committer = made.person("committer")
            helpers = re.findall(r"^co-authored-by:.*?<(.*?)>", made.message, re.MULTILINE | re.IGNORECASE)
            signed = made.key(committer, self.signers)
            if _among(person, [made.person("author"), committer, *helpers]) or (key and key == signed):
                raise ForgeError(f"{person} is an author of commit {each[:8]}.", hint="Someone else must approve it.")
            if self.review and not signed:
                hint = f"Its author can sign the change with git rebase --force-rebase --gpg-sign {base[:8]}."
                raise ForgeError(f"Commit {each[:8]} is not signed with an allowed key of {committer}.", hint=hint)

    def validate_approval(self, approval: SignedObject, base: str, commit: str) -> None:
        person = approval.person("tagger")
        if approval.headers("object") != [commit] or not approval.message.startswith(approval_header(self.root)):
            raise ForgeError(f"There is no approval of commit {commit[:8]}.")
        self.validate_approver(person, base, commit, self._key(approval, person, "The approval"))

    def validate_merge(self, commit: str) -> None:
        """It must hold the approved change and nothing else."""
        made = SignedObject.commit(self.root, commit)
        parents, person = made.headers("parent"), made.person("committer")
        if len(parents) != 2 or not (approval := _unquoted(made.message)).text:
            raise ForgeError("It did not come through forge merge.")
        self.validate_merger(person)
        if self.review:
            self._key(made, person, "The merge")
        self.validate_approval(approval, *parents)
        if made.headers("tree") != [commits.merged_tree(self.root, *parents)]:
            raise ForgeError("It holds more than the approved change.")

    def _key(self, signed: SignedObject, person: str, what: str) -> str:
        if key := signed.key(person, self.signers):
            return key
        hint = f"The released {self.review.signers} lists the allowed ones." if self.review else ""
        raise ForgeError(f"{what} is not signed with a key of {person}.", hint=hint)
