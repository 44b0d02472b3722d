"""The manual's examples run as they are written, and its links resolve.

The examples of one page run from top to bottom in one shell, on a terminal. A page starts in its own copy of the built
example project, unless it is in `START_EMPTY`. The opening line of a fenced block says what is done with it:

    ```console               Run each `$ command`, and compare its output with the lines below it.
    ```console status=1      The same, but the last command must exit with this status instead of 0.
    ```yaml write=PATH       Write the block to a file. This and the next two work with any language.
    ```yaml append=PATH      Add the block to the end of a file.
    ```yaml quote=PATH       Check that the file has these lines, in this order.

Other blocks are not run. In shown output, a line of `...` stands for any number of lines, and `...` within a line for
any text. Column widths, ids, durations and the current time are ignored.

After changing what a command prints, run this file with UPDATE_MANUAL=1. That rewrites the output that no longer
matches. Read the diff, and shorten long output with `...` again.
"""

import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from projects import BIN, REPOSITORY

import forge_dagster
from forge_dagster.core.check_codes import CheckCode

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "examples/flights/README.md", *sorted(DOCS.rglob("*.md"))]
START_EMPTY = {"docs/start/tutorial.md", "docs/guides/review.md"}
#: These are about servers, and the tests of those run their commands.
GUIDES_WITHOUT_TRANSCRIPT = {"console.md", "production.md", "shared-store.md"}

FENCED_BLOCK = re.compile(r"^```(?P<language>\w+) ?(?P<option>\S*)\n(?P<body>.*?)^```$", re.DOTALL | re.MULTILINE)
#: A command goes on over the lines after an open double quote or a backslash. Its output ends at the next prompt.
COMMAND = re.compile(r"""^\$ (?P<line>(?:"[^"]*"|'[^'\n]*'|\\\n|.)*)\n(?P<shown>(?:(?!\$ ).*\n)*)""", re.MULTILINE)
END_OF_COMMAND = "@@ exit status "
VARYING = {
    r"run-\d{8}-\d{6}-\w{6}": "<run>",
    # The examples' own data is older than 2026.
    r"20(?:2[6-9]|[3-9]\d)-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d)?(?:\.\d+)?)?": "<now>",
    r"\b\d+\.\d ?s\b|(?<=\"seconds\": )[\d.]+": "<seconds>",
    r"\b\d+(?:\.\d)? [kM]B\b": "<size>",
    r"\b[0-9a-f]{7,64}\b": "<id>",
    r"─+": "─",
    r" +": " ",
}


@dataclass(frozen=True)
class Command:
    line: str
    shown: str
    #: Where the shown output starts and ends in the page's text.
    span: tuple[int, int]
    status: int


def name_of(page: Path) -> str:
    return page.relative_to(REPOSITORY).as_posix()


def parse_examples(text: str) -> tuple[str, list[Command]]:
    """Return a shell script that does all that a page shows, and the commands whose output it marks."""
    script, commands = [], []
    for block in FENCED_BLOCK.finditer(text):
        option, _, value = block["option"].partition("=")
        assert option in ("", "status", "write", "append", "quote"), f"Unknown option in {block[0]}"
        if option in ("write", "append"):
            redirect = {"write": ">", "append": ">>"}[option]
            script.append(f"printf %s {shlex.quote(block['body'])} {redirect} {value}")
        if block["language"] != "console":
            continue
        found = list(COMMAND.finditer(text, *block.span("body")))
        for match in found:
            status = int(value) if value and match is found[-1] else 0
            commands.append(Command(match["line"], match["shown"], match.span("shown"), status))
            script += [match["line"], f'echo "{END_OF_COMMAND}$?"']
    return "\n".join(script), commands


def run_on_terminal(script: str, folder: Path, home: Path) -> list[tuple[str, int]]:
    """Return the output and exit status of each command. A dumb terminal gets no progress lines or colours."""
    (home / "gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.org\n")
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "GIT_CONFIG_GLOBAL": str(home / "gitconfig"),
        "GIT_PAGER": "cat",
        "TERM": "dumb",
        "COLUMNS": "160",
        "LINES": "50",
    }
    # The pages show what a user sees, for whom FORGE chooses the cheaper way.
    del environment["FORGE_INCREMENTAL"]
    reader, terminal = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    received = b""
    with subprocess.Popen(["sh", "-c", script], cwd=folder, env=environment, **streams):
        os.close(terminal)
        # Linux reports the end of a terminal's output as an error.
        with suppress(OSError):
            while chunk := os.read(reader, 65536):
                received += chunk
    os.close(reader)
    text = received.decode().replace("\r\n", "\n").replace(str(home), "/home/ada")
    parts = re.findall(rf"(.*?){END_OF_COMMAND}(\d+)\n", text, re.DOTALL)
    return [(output, int(status)) for output, status in parts]


def normalise(output: str) -> list[str]:
    for pattern, placeholder in VARYING.items():
        output = re.sub(pattern, placeholder, output)
    return [line.strip() for line in output.splitlines() if line.strip()]


def is_shown_as(output: str, shown: str) -> bool:
    pattern = ""
    for line in normalise(shown):
        if line == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(map(re.escape, line.split("..."))) + r"\n"
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in normalise(output))) is not None


def rewrite_output(page: Path, outputs: dict[Command, str]) -> None:
    text = page.read_text()
    for command in sorted(outputs, key=lambda command: command.span, reverse=True):
        start, end = command.span
        lines = outputs[command].strip("\n").splitlines()
        text = text[:start] + "".join(f"{line.rstrip()}\n" for line in lines) + text[end:]
    page.write_text(text)


def example_project(scratch):
    scratch.forge("init", ".")
    assert scratch.project.build(fetch=True).ok


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=name_of)
def test_commands_print_what_the_page_shows(page, tmp_path, built_once):
    folder = tmp_path
    if name_of(page) not in START_EMPTY:
        folder = built_once(example_project).copy_to(tmp_path / "acme").root
    script, commands = parse_examples(page.read_text())
    results = dict(zip(commands, run_on_terminal(script, folder, home=tmp_path), strict=True))

    differing = {command: output for command, (output, _) in results.items() if not is_shown_as(output, command.shown)}
    if os.environ.get("UPDATE_MANUAL"):
        rewrite_output(page, differing)
        differing = {}
    for command, (output, status) in results.items():
        assert status == command.status, f"$ {command.line}\n{output}"
        assert command not in differing, f"$ {command.line}\nThe page shows:\n{command.shown}\nIt prints:\n{output}"


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("orders built 12 0.1s\n2 built\n", True),
        ("...\n2 built\n", True),
        ("orders ...\n...\n", True),
        ("orders built 13 0.1s\n2 built\n", False),
        ("orders ...\n", False),
        ("", False),
    ],
)
def test_only_varying_and_omitted_output_is_ignored(shown, expected):
    assert is_shown_as("orders   built  12  3.4s\n\n2 built\n", shown) == expected


def test_guides_show_real_output():
    without = {page.name for page in DOCS.glob("guides/*.md") if "```console" not in page.read_text()}
    assert without == GUIDES_WITHOUT_TRANSCRIPT


def test_quoted_files_have_the_quoted_lines():
    for page in PAGES:
        for block in FENCED_BLOCK.finditer(page.read_text()):
            option, _, path = block["option"].partition("=")
            if option == "quote":
                remaining = iter((REPOSITORY / path).read_text().splitlines())
                for line in block["body"].splitlines():
                    assert line in remaining, f"{name_of(page)} quotes a line that {path} lacks"


def prose_of(page: Path) -> str:
    return FENCED_BLOCK.sub("", page.read_text())


def links_of(page: Path) -> list[tuple[Path, str]]:
    """Return the file and the anchor of each link that stays in the repository."""
    links = []
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        links.append(((page.parent / path).resolve() if path else page, anchor))
    return links


def anchors_of(page: Path) -> set[str]:
    """Return the anchors that GitHub and GitLab give to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = [
        f"{name_of(page)} -> {name_of(target)}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links_of(index)} == {index}


def test_the_reference_names_every_export_method_and_code():
    exports = [name for name in forge_dagster.__all__ if name != "__version__"]
    methods = [name for name in vars(forge_dagster.Project) if not name.startswith("_")]
    codes = [*forge_dagster.ErrorCode, *forge_dagster.ReasonCode, *CheckCode]
    for page, names in {"python.md": exports + methods, "reports.md": codes}.items():
        text = prose_of(DOCS / "reference" / page)
        assert [name for name in names if not re.search(rf"[`.]{name}[`(]", text)] == []
