import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from erp import failure, fetch, load

HELP_DESK = """
    import os

    import dlt
    from dlt.sources.rest_api import rest_api_source

    def tickets():
        endpoint = {
            "path": "tickets",
            "data_selector": "items",
            "paginator": {"type": "json_link", "next_url_path": "next"},
            "params": {"since": "{incremental.start_value}"},
            "incremental": {"cursor_path": "changed", "initial_value": 0},
        }
        client = {"base_url": os.environ["DESK_URL"], "auth": {"token": dlt.secrets["desk.token"]}}
        resource = {"name": "tickets", "endpoint": endpoint, "primary_key": "id", "write_disposition": "merge"}
        return rest_api_source({"client": client, "resources": [resource]})
    """


@pytest.fixture
def desk(monkeypatch):
    """An API with pages of two tickets. `statuses` lists the answers to come, after which it is 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            query = {name: int(value) for name, [value] in parse_qs(urlsplit(self.path).query).items()}
            server.requests.append(query)
            found = [ticket for ticket in server.tickets if ticket["changed"] >= query["since"]][query.get("skip", 0) :]
            following = f"{server.url}/tickets?{urlencode({**query, 'skip': query.get('skip', 0) + 2})}"
            body = json.dumps({"items": found[:2], "next": following if found[2:] else None}).encode()
            status = server.statuses.pop(0) if server.statuses else 200
            self.send_response(status if self.headers["Authorization"] == "Bearer open-sesame" else 401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.statuses = f"http://127.0.0.1:{server.server_port}", [], []
        server.tickets = [{"id": n, "changed": n} for n in range(1, 6)]
        monkeypatch.setenv("DESK_URL", server.url)
        monkeypatch.setenv("RUNTIME__REQUEST_BACKOFF_FACTOR", "0")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_dlts_rest_client_pages_retries_and_goes_on_from_its_cursor(scratch, desk):
    files = {"desk.py": HELP_DESK, ".dlt/secrets.toml": '[desk]\ntoken = "open-sesame"'}
    scratch.source("python: 'desk:tickets', key: id", files)
    desk.statuses = [200, 503, 429]
    scratch.forge("build", "--fetch", env={})
    assert [request.get("skip") for request in desk.requests] == [None, 2, 2, 2, 4]
    assert scratch.value("SELECT count(*) FROM s") == 5

    desk.tickets += [{"id": 1, "changed": 6}, {"id": 7, "changed": 7}]
    desk.statuses = [200, 403]
    assert "403" in scratch.forge("fetch", status=1, env={}).stderr
    scratch.forge("build", "--fetch", env={})
    assert desk.requests[-1]["since"] == 5
    assert scratch.rows("SELECT id FROM raw.s WHERE _delivery = 2") == [(1,), (7,)]
    assert "1 unchanged" in scratch.forge("fetch", env={}).stdout


def resource(scratch, code, settings=""):
    return scratch.source(f"python: 'crm:rows', {settings}", {"crm.py": f"import dlt, os, pendulum\n{code}"})


@pytest.mark.slow
def test_a_resource_keeps_its_incremental_state(scratch):
    code = """
@dlt.resource(primary_key="id")
def rows(at=dlt.sources.incremental("at", initial_value=pendulum.datetime(2025, 1, 1))):
    assert os.environ["RUNTIME__DLTHUB_TELEMETRY"] == "false" and at.start_value.to_date_string()
    yield [{{"id": n, "at": pendulum.datetime(2025, 5, n)}} for n in range(1, {})]
"""
    assert fetch(resource(scratch, code.format(3))).rows == 2
    fetch(scratch, "unchanged")
    assert fetch(resource(scratch, code.format(4))).rows == 1
    assert fetch(scratch, full=True).rows == 3
    assert "DLT_PROJECT_DIR" not in os.environ


def test_a_resource_that_replaces_its_rows_does_so_here(scratch):
    code = "rows = dlt.resource([{{'id': {}}}], name='rows', write_disposition='replace')"
    load(resource(scratch, code.format(1)))
    assert load(resource(scratch, code.format(2))) == [(2,)]


def test_a_resource_that_merges_needs_a_key(scratch):
    resource(scratch, "rows = dlt.resource([{'id': 1}], name='rows', write_disposition='merge', primary_key='id')")
    assert "Add key: [id]." in failure(scratch)


def test_a_dlt_source_must_select_one_resource(scratch):
    code = "@dlt.source\ndef rows(size=1):\n    return [dlt.resource([{{'n': size}}], name=name) for name in '{}']"
    assert "has the resources a, b" in failure(resource(scratch, code.format("ab")))
    assert fetch(resource(scratch, code.format("a"))).rows == 1
