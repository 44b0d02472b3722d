import re
import signal
import socket
import subprocess

import pytest
from office import TOKEN, Client, serving
from projects import BIN


@pytest.mark.slow
def test_the_command_prints_its_address_and_needs_the_token(shared_office):
    command = [BIN / "forge", "console", "--port", "0"]
    with subprocess.Popen(
        command, cwd=shared_office.root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url, token = re.fullmatch(
                r"(http://127\.0\.0\.1:\d+)/\?token=(\S{32})\n", server.stdout.readline()
            ).groups()
            client = Client(url, {})
            assert "office" not in client.get("/reviews", 401).text
            client.get("/", 401, token=f"{token}x")
            client.post("undo", {"decision": "1"}, 401)
            assert token not in client.get("/", token=token).source
            client.get("/reviews")
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.communicate(timeout=60)[1], server.returncode) == ("", 0)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--role", "gest"], 'Did you mean "guest"?'),
        (["--role-header", "X-Role"], "needs --user-header"),
        (["--port", "TAKEN"], "Address already in use. Name another"),
    ],
)
def test_a_wrong_option_is_refused_at_the_start(shared_office, arguments, said):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = (each.replace("TAKEN", str(taken.getsockname()[1])) for each in arguments)
        assert said in shared_office.forge("console", *given, status=2).stderr


def test_a_form_from_elsewhere_is_refused(office, console):
    form = console.get("/reviews").form("pair") | {"verdict": "confirm"}
    console.post("pair", form, 403, form_key="")
    console.post("pair", form, 403, form_key="ä")
    Client(console.url, {"X-Forge-Token": TOKEN, "Sec-Fetch-Site": "same-site"}).post("pair", form, 403)
    console.post("pair", form, 413, reason="x" * (1 << 20))
    assert office.rows("FROM forge.decisions") == []
    for back in ("//example.org", "/\\example.org", "https://example.org", "/\t/example.org"):
        answer = console.session.post(f"{console.url}/decide/pair", form | {"back": back}, allow_redirects=False)
        assert answer.headers["Location"].startswith("/?notice=")


def test_headers_count_only_behind_a_proxy(office, proxy):
    with serving(office, "guest") as direct:
        assert "as guest" in direct.as_user("ann", "steward").get("/").text
    assert "ann as steward" in proxy.as_user("ann", "steward").get("/").text
    assert "must send the header X-User" in proxy.get("/", 403).text
    assert "no role in this project" in proxy.as_user("ann", "admin").get("/", 403).text
    proxy.as_user("ann", "").get("/", 403)
    Client(proxy.url, {"X-User": "ann", "X-Role": "steward"}).get("/", 401, token=TOKEN)
    anns = proxy.as_user("ann", "steward").get("/reviews").form("pair")
    proxy.as_user("bob", "steward").post("pair", anns, 403, verdict="confirm")
