"""A release whose `review:` nobody can satisfy would be the last one ever, so that is an error beforehand."""

from fnmatch import fnmatch
from pathlib import Path

from forge_dagster.config.settings import Review
from forge_dagster.config.text import read_text
from forge_dagster.core.errors import Diagnostics


def read_signers(root: Path, review: Review) -> list[tuple[str, str]]:
    """Each address or pattern in the file, with its key."""
    lines = (line.split() for line in read_text(root, review.signers).splitlines()) if review.signers else ()
    keys = ((words[0], word) for words in lines for word in words[2:] if word.startswith("AAAA"))
    return [(who, key) for names, key in keys if not names.startswith("#") for who in names.strip('"').split(",")]


def validate_signers(root: Path, review: Review, diagnostics: Diagnostics) -> None:
    if not review.signers:
        return
    if not (root / review.signers).is_file() or not (root / review.signers).resolve().is_relative_to(root):
        hint = "Commit one with a line for each person, as in: ada@example.org ssh-ed25519 AAAA..."
        diagnostics.error(f"The project has no file {review.signers}.", review.at("signers"), hint)
        return
    with diagnostics.collect():
        known = [who for who, _ in read_signers(root, review)]
        for role in ("approvers", "mergers"):
            people = getattr(review, role)
            keyless = [each for each in people if not any(fnmatch(each.lower(), who.lower()) for who in known)]
            tell = diagnostics.error if len(keyless) == len(people) else diagnostics.warn
            for person in keyless:
                tell(f"{review.signers} has no key for {person}.", review.at(role), "Add a line with it there.")
