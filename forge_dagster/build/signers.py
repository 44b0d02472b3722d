"""Checks the file of allowed SSH keys that the setting `review` names.

If nobody could approve or merge under a released `review`, that release would be the last one ever. So this is an error
already when the project is compiled.
"""

from fnmatch import fnmatch
from pathlib import Path

from forge_dagster.config.settings import Review
from forge_dagster.config.text import read_text
from forge_dagster.core.errors import Diagnostics, ErrorCode


def read_signers(root: Path, review: Review) -> list[tuple[str, str]]:
    """Return each address or pattern in the signers file with its key.

    A line is in OpenSSH's format for allowed signers, such as `ada@example.org,*@ada.org ssh-ed25519 AAAAC3...`.
    """
    if not review.signers:
        return []
    signers = []
    for line in read_text(root, review.signers).splitlines():
        words = line.split()
        if not words or words[0].startswith("#"):
            continue
        for key in words[2:]:
            if key.startswith("AAAA"):
                signers += [(pattern, key) for pattern in words[0].strip('"').split(",")]
    return signers


def validate_signers(root: Path, review: Review, diagnostics: Diagnostics) -> None:
    """Warn of each approver and merger who has no key. It is an error if no approver, or no merger, has one."""
    if not review.signers:
        return
    file = root / review.signers
    if not file.is_file() or not file.resolve().is_relative_to(root):
        hint = "Commit one with a line for each person, as in: ada@example.org ssh-ed25519 AAAA..."
        message = f"The project has no file {review.signers}."
        diagnostics.error(message, review.at("signers"), hint, code=ErrorCode.INVALID_SETTING)
        return
    with diagnostics.collect():
        patterns = [pattern.lower() for pattern, _ in read_signers(root, review)]
        for setting, people in (("approvers", review.approvers), ("mergers", review.mergers)):
            keyless = [person for person in people if not any(fnmatch(person.lower(), p) for p in patterns)]
            report = diagnostics.error if len(keyless) == len(people) else diagnostics.warn
            for person in keyless:
                report(
                    f"{review.signers} has no key for {person}.",
                    review.at(setting),
                    "Add a line with it there.",
                    code=ErrorCode.INVALID_SETTING,
                    fields={"person": person},
                )
