"""A project with something for every page of the console, and a client for that console."""

import re
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from html import unescape
from html.parser import HTMLParser

import requests
import uvicorn
from projects import Scratch

from forge_dagster import web
from forge_dagster.api.limits import Limits
from forge_dagster.console.auth import Authenticator

TOKEN = "a-token-for-the-tests"
#: Every marked value has one of these, in some case, and no other value has.
SECRETS = ("zorba", "quux", "hush")
MARKUP = "<img src=x onerror=alert(1)>'\""
ODD_KEY = "../a b?&#<i>"
CRM = "id,number,name,town,email,team,age\n"
OFFICE = {
    "forge.yaml": """
        name: office
        sources:
          crm: {path: crm.csv, mode: snapshot}
          web: {path: web.csv, columns: {id: int}, on_invalid: quarantine}
          teams: {path: teams.csv, mode: snapshot}
        """,
    "crm.csv": CRM
    + "1,P1,Zorba Adler,Bonn,hush1@x.org,T1,30\n1,P1,Zorba Adler,Bonn,hush1@x.org,T2,30\n"
    + "2,P2,Quuxley Berg,Kiel,hush2@x.org,T1,41\n3,P3,Zorbanne Cole,Ulm,hush3@x.org,T1,52\n"
    + f'4,{ODD_KEY},Quuxa Dorn,"{MARKUP.replace(chr(34), chr(34) * 2)}",hush4@x.org,T1,20\n'
    + "5,P5,Quuxin Ebert,Jena,hush-no-address,T1,33\n6,P6,Zorbo Falk,Gera,hush6@x.org,T1,old\n",
    "web.csv": "id,name,town,email\n1,Quuxley Berg,,\n2,Zorbanne Cole,,\n"
    "3,Z. Zorba,Bonn,hush1@x.org\nx,Quux,,hush9@x.org\n",
    "teams.csv": "code,title\nT1,Sales\nT2,Support\n",
    "transforms/signups.sql": "SELECT id, trim(name) AS name, town, email FROM web WHERE id < 99 AND '<b>' <> ''",
    "ontology/office.yaml": """
        object: Person
        key: number
        properties:
          number: {type: text}
          name: {type: text, markings: [personal], resolve: {leading: [crm]}}
          email: {type: text, pattern: '.+@.+', markings: [personal]}
          town: {type: text}
          age: {type: integer}
          team: {type: reference, to: Team}
        identity: {keys: [email], match: {compare: {name: name, town: exact}, link_above: 0.999, never_below: 0.5}}
        ---
        {mapping: crm, object: Person, reads: crm, key: id,
         properties: {number: number, name: name, email: email, town: town, team: team, age: age}}
        ---
        {mapping: web, object: Person, reads: signups, key: id, properties: {name: name, email: email, town: town}}
        ---
        {object: Team, key: code, properties: {code: {type: text}, title: {type: text}}}
        ---
        {mapping: teams, object: Team, reads: teams, key: code, properties: {code: code, title: title}}
        ---
        {link: staff, between: [Team, Person], cardinality: one_to_many, via: Person.team}
        ---
        {action: birthday, object: Person@1, parameters: {age: integer}, when: $age > age, set: {age: $age}}
        ---
        {action: rename, object: Person@1, parameters: {to: text}, set: {name: $to}}
        ---
        {role: guest, objects: [Person@1]}
        ---
        {role: clerk, objects: [Person@1, Team@1], decides: [conflicts], actions: [birthday]}
        ---
        {role: steward, objects: [Person@1, Team@1], markings: [personal], decides: [matches, conflicts]}
        """,
}


class CompilingOnce(Scratch):
    """Reuses the compiled project between calls, as the console does. For tests that read many times in a role."""

    @cached_property
    def project(self):
        project = super().project
        return project._for_request(replace(project._workspace, compile_cache={}), None)


def build_office(scratch):
    scratch.write(OFFICE).build()


class Page(HTMLParser):
    """`forms` holds each form's address and the fields that have a value."""

    def __init__(self, response):
        super().__init__()
        self.status, self.source, self.url = response.status_code, response.text, response.url
        self.links, self.forms, self.tags = [], [], set()
        self.feed(self.source)
        self.text = " ".join(unescape(re.sub(r"<[^>]*>", " ", re.sub("</?mark>", "", self.source))).split())

    def handle_starttag(self, tag, attributes):
        own = dict(attributes)
        self.tags |= {tag, *(f"[{name}]" for name in own)}
        if tag == "a" and own.get("href", "").startswith("/"):
            self.links.append(own["href"])
        if tag == "form":
            self.forms.append((own.get("action", ""), {}))
        if tag == "input" and own.get("type") != "radio" and own.get("value"):
            self.forms[-1][1][own["name"]] = own["value"]

    def form(self, name, **having):
        found = (fields for path, fields in self.forms if path == f"/decide/{name}")
        return next((fields for fields in found if having.items() <= fields.items()), None)


class Client:
    def __init__(self, url, headers):
        self.url, self.session = url, requests.Session()
        self.session.trust_env = False
        self.session.headers.update(headers)

    def get(self, path, status=200, **query):
        page = Page(self.session.get(self.url + path, params=query))
        assert page.status == status, (path, page.text)
        return page

    def post(self, name, fields, status=200, **more):
        page = Page(self.session.post(f"{self.url}/decide/{name}", {**fields, **more}))
        assert page.status == status, page.text
        return page

    def as_user(self, user, role):
        return Client(self.url, {"X-Forge-Token": TOKEN, "X-User": user, "X-Role": role})


@contextmanager
def serving(scratch, role=None, proxy=False, seconds=60, rate=10_000):
    guard = Authenticator(TOKEN, role, *(("X-User", "X-Role") if proxy else ()))
    with web.open_app(scratch.project, guard, Limits(seconds, rate)) as app, web.listen("127.0.0.1", 0) as listener:
        server = uvicorn.Server(web.server_config(app))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}", {"X-Forge-Token": TOKEN})
        finally:
            server.should_exit = True
            thread.join()
