"""Reads Git commits and tags with their SSH signatures, verifies those, and makes new ones."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from forge_dagster.build.git import run, to_bytes, try_git
from forge_dagster.core.errors import ErrorCode, ForgeError

_SIGNATURE_START = "-----BEGIN SSH SIGNATURE-----"
_SIGNATURE_HEADER = re.compile(r"^gpgsig(?:-sha256)? (.*\n(?: .*\n)*)", re.MULTILINE)


@dataclass(frozen=True)
class SignedObject:
    """A Git commit or tag, split into its signature and the text that the signature covers."""

    #: The headers and the message. Everything is read from here, so that nothing unsigned is trusted.
    text: str
    #: Empty if the object is not signed.
    signature: str

    @classmethod
    def commit(cls, root: Path, commit: str) -> Self:
        """Read a commit. Its signature is a header, whose further lines are indented by one space."""
        headers, _, message = run(root, "cat-file", "commit", commit).stdout.partition("\n\n")
        headers += "\n"
        match = _SIGNATURE_HEADER.search(headers)
        signature = match[1].replace("\n ", "\n") if match else ""
        return cls(f"{_SIGNATURE_HEADER.sub('', headers)}\n{message}", signature)

    @classmethod
    def tag(cls, content: str) -> Self:
        """Parse the content of an annotated tag. Its signature follows the message."""
        text, begin, rest = content.rpartition(_SIGNATURE_START)
        return cls(text, begin + rest) if begin else cls(content, "")

    def headers(self, name: str) -> list[str]:
        """Return the values of all headers with this name, such as `parent`."""
        return re.findall(rf"^{name} (.*)$", self.text.partition("\n\n")[0], re.MULTILINE)

    @property
    def message(self) -> str:
        return self.text.partition("\n\n")[2]

    def person(self, role: str) -> str:
        """Return the address of the `author`, `committer` or `tagger`."""
        return next((address for line in self.headers(role) for address in re.findall("<(.*?)>", line)), "")

    def verified_key(self, person: str, signers: str | None) -> str | None:
        """Return the fingerprint of the signing key, if the signature is valid and the key is this person's.

        Args:
            signers: The text of an allowed-signers file. With None, any key will do.
        """
        if not self.signature.startswith(_SIGNATURE_START):
            return None
        with TemporaryDirectory(prefix="forge-") as folder:
            Path(folder, "signature").write_bytes(to_bytes(self.signature))
            Path(folder, "signers").write_bytes(to_bytes(signers or ""))
            for name in dict.fromkeys([person, person.lower()]):
                mode = ["check-novalidate"] if signers is None else ["verify", "-f", "signers", "-I", name]
                command = ["ssh-keygen", "-Y", *mode, "-n", "git", "-s", "signature"]
                try:
                    result = subprocess.run(command, cwd=folder, input=to_bytes(self.text), capture_output=True)
                except OSError:
                    hint = "Install OpenSSH 8.2 or newer."
                    raise ForgeError("ssh-keygen is not installed.", hint=hint, code=ErrorCode.GIT_FAILED) from None
                if not result.returncode:
                    return result.stdout.split()[-1].decode()
        return None


def require_signing_key(root: Path) -> None:
    """Raise unless Git is set up with a key to sign with."""
    if not try_git(root, "config", "user.signingkey") and not try_git(root, "config", "gpg.ssh.defaultKeyCommand"):
        hint = "Run git config user.signingkey ~/.ssh/id_ed25519."
        raise ForgeError("Git has no key to sign with.", hint=hint, code=ErrorCode.GIT_FAILED)


def run_git_signed(root: Path, *arguments: str, text: str) -> str:
    """Run a Git command that signs with the user's SSH key, and return its output."""
    require_signing_key(root)
    result = run(root, "-c", "gpg.format=ssh", "-c", "i18n.commitEncoding=UTF-8", *arguments, text=text)
    # Some versions of Git report that they could not sign a tag, and exit as if they had.
    if result.returncode or result.stderr.startswith("error:"):
        cause = result.stderr.strip().partition("\n")[0].removeprefix("error: ").rstrip(".?\r")
        hint = "Check that user.signingkey names your SSH key."
        raise ForgeError(f"Git could not sign: {cause}.", hint=hint, code=ErrorCode.GIT_FAILED)
    return result.stdout.strip()
