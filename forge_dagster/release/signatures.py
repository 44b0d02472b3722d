"""Git's commits and tags as signed texts, and whose SSH key signed them."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from forge_dagster.build.git import ask, run, to_bytes
from forge_dagster.core.errors import ForgeError

_BEGIN = "-----BEGIN SSH SIGNATURE-----"
_SIGNATURE = re.compile(r"^gpgsig(?:-sha256)? (.*\n(?: .*\n)*)", re.MULTILINE)


@dataclass(frozen=True)
class SignedObject:
    """`text` is what the `signature` covers, and all that is read."""

    text: str
    signature: str

    @classmethod
    def commit(cls, root: Path, commit: str) -> Self:
        head, _, message = run(root, "cat-file", "commit", commit).stdout.partition("\n\n")
        found = _SIGNATURE.search(head + "\n")
        return cls(f"{_SIGNATURE.sub('', head + chr(10))}\n{message}", found[1].replace("\n ", "\n") if found else "")

    @classmethod
    def tag(cls, whole: str) -> Self:
        text, begin, rest = whole.rpartition(_BEGIN)
        return cls(text, begin + rest) if begin else cls(whole, "")

    def headers(self, name: str) -> list[str]:
        return re.findall(rf"^{name} (.*)$", self.text.partition("\n\n")[0], re.MULTILINE)

    @property
    def message(self) -> str:
        return self.text.partition("\n\n")[2]

    def person(self, role: str) -> str:
        """The address of the `author`, `committer` or `tagger`."""
        return next((address for line in self.headers(role) for address in re.findall("<(.*?)>", line)), "")

    def key(self, person: str, signers: str | None) -> str | None:
        """The fingerprint of the key that signed it, if the allowed `signers` give that key to this person.

        Without such a list, any key will do.
        """
        if not self.signature.startswith(_BEGIN):
            return None
        with TemporaryDirectory(prefix="forge-") as folder:
            Path(folder, "signature").write_bytes(to_bytes(self.signature))
            Path(folder, "signers").write_bytes(to_bytes(signers or ""))
            for name in dict.fromkeys([person, person.lower()]):
                how = ["check-novalidate"] if signers is None else ["verify", "-f", "signers", "-I", name]
                command = ["ssh-keygen", "-Y", *how, "-n", "git", "-s", "signature"]
                try:
                    done = subprocess.run(command, cwd=folder, input=to_bytes(self.text), capture_output=True)
                except OSError:
                    raise ForgeError("ssh-keygen is not installed.", hint="Install OpenSSH 8.2 or newer.") from None
                if not done.returncode:
                    return done.stdout.split()[-1].decode()
        return None


def require_signing_key(root: Path) -> None:
    if not ask(root, "config", "user.signingkey") and not ask(root, "config", "gpg.ssh.defaultKeyCommand"):
        raise ForgeError("Git has no key to sign with.", hint="Run git config user.signingkey ~/.ssh/id_ed25519.")


def run_git_signed(root: Path, *arguments: str, text: str) -> str:
    """Run a Git command that signs with the user's SSH key."""
    require_signing_key(root)
    done = run(root, "-c", "gpg.format=ssh", "-c", "i18n.commitEncoding=UTF-8", *arguments, text=text)
    # Some versions of Git tell that they could not sign a tag, and exit as if they had.
    if done.returncode or done.stderr.startswith("error:"):
        cause = done.stderr.strip().partition("\n")[0].removeprefix("error: ").rstrip(".?\r")
        raise ForgeError(f"Git could not sign: {cause}.", hint="Check that user.signingkey names your SSH key.")
    return done.stdout.strip()
