"""In Chromium, behind a real nginx with the configuration that the manual shows."""

import os
import re
import shutil
import socket
import subprocess

import pytest
from office import TOKEN
from playwright.sync_api import expect
from projects import BIN, REPOSITORY, until

pytestmark = pytest.mark.browser


@pytest.fixture
def console_url(office):
    headers = ["--user-header", "X-Forwarded-User", "--role-header", "X-Forwarded-Groups"]
    command = [BIN / "forge", "console", "--port", "0", *headers]
    environment = os.environ | {"FORGE_CONSOLE_TOKEN": TOKEN}
    with subprocess.Popen(command, cwd=office.root, env=environment, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().split()[0].rstrip("/")
        server.terminate()


@pytest.fixture
def proxy_url(console_url, tmp_path):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "This test needs nginx."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    [site] = re.findall(r"```nginx\n(.*?)```", (REPOSITORY / "docs/guides/console.md").read_text(), re.DOTALL)
    for shown, own in {
        "443 ssl": f"127.0.0.1:{port}",
        "http://127.0.0.1:3001": console_url,
        "THE_TOKEN": TOKEN,
    }.items():
        site = site.replace(shown, own)
    folders = "".join(f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    settings = "daemon off; master_process off; pid nginx.pid; events {}"
    (tmp_path / "nginx.conf").write_text(f"{settings} http {{ access_log off; {folders} {site} }}")
    (tmp_path / "forge.passwords").write_text("ann:{PLAIN}secret\nbob:{PLAIN}secret\n")
    with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as server:
        until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        yield f"http://127.0.0.1:{port}"
        server.terminate()


def test_each_person_has_the_name_and_role_that_the_proxy_gives(browser, office, console_url, proxy_url):
    def signed_in(user, **options):
        return browser.new_context(
            base_url=proxy_url, http_credentials={"username": user, "password": "secret"}, **options
        )

    with signed_in("ann") as context:
        page = context.new_page()
        page.goto("/reviews")
        page.get_by_label("Reason").fill("Same street")
        page.get_by_role("button", name="Confirm").click()
        expect(page.get_by_role("status")).to_contain_text("Quuxley Berg")
        assert (page.url.startswith(proxy_url), TOKEN in page.content(), context.cookies()) == (True, False, [])
        page.goto("/objects/Person?property=age&operator=gt&value=50")
        with page.expect_download() as download:
            page.get_by_label("Download as CSV").click()
        assert "Zorbanne Cole" in download.value.path().read_text()
        assert context.request.get(console_url).status == 401
    assert office.rows("SELECT decided_by, reason FROM forge.decisions") == [("ann", "Same street")]

    with signed_in("bob", extra_http_headers={"X-Forwarded-User": "ann", "X-Forwarded-Groups": "steward"}) as context:
        page = context.new_page()
        page.goto("/reviews")
        expect(page.locator("aside footer")).to_have_text("bobas guest")
        assert ("may not decide" in page.content(), "Zorbanne" in page.content()) == (True, False)
