"""A project with something for every route of the API, and a client for that API."""

from contextlib import contextmanager
from urllib.parse import quote

import requests
from office import serving

from forge_dagster.services.tokens import create_token

#: Every marked value has one of these, in some case, and no other value has.
SECRETS = ("zorba", "quux", "hush")
ODD_KEY = "a/b %2F?ü"
CRM = "id,number,name,email,town,credit,joined,seen,home,team,since\n"
CLUB = {
    "forge.yaml": """
        name: club
        sources:
          crm: {path: crm.csv, mode: snapshot}
          web: {path: web.csv, mode: snapshot}
          teams: {path: teams.csv, mode: snapshot}
          visits: {path: visits.csv, mode: snapshot}
        """,
    "crm.csv": CRM
    + "1,M1,Zorba Adler,hush1@x.org,Bonn,10.50,2020-02-29,2024-03-31 12:00:00+02,POINT (7.1 50.7),1,2020-01-01\n"
    + "2,M2,Quuxley Berg,hush2@x.org,Kiel,0.10,2021-01-01,,,1,2020-01-01\n"
    + "2,M2,Quuxley Berg,hush2@x.org,Bonn,0.10,2021-01-01,,,1,2023-01-01\n"
    + "3,M3,Zorbanne Cole,hush3@x.org,Ulm,99.00,,,,1,2020-01-01\n"
    + "3,M3,Zorbanne Cole,hush3@x.org,Ulm,99.00,,,,2,2020-01-01\n"
    + f"4,{ODD_KEY},Quuxa Dorn,hush4@x.org,,,,,,2,2020-01-01\n",
    "web.csv": "id,name,email,town\n1,Z. Zorba,hush1@x.org,\n2,Quuxley Berg,,\n",
    "teams.csv": "id,title\n1,Rowing\n2,Chess\n10,Choir\n",
    "visits.csv": "member,team,times,note\nM1,2,3,hush note\nM1,10,1,\nM2,10,5,\n",
    "ontology/club.yaml": """
        object: Member
        description: Somebody who has joined.
        key: number
        properties:
          number: {type: text}
          name: {type: text, markings: [personal], resolve: {leading: [crm]}}
          email: {type: text, pattern: '.+@.+', markings: [personal]}
          town: {type: text, description: Where they live.}
          credit: {type: number, scale: 2, min: 0, unit: EUR}
          joined: {type: date}
          seen: {type: timestamp}
          home: {type: geometry}
          team: {type: reference, to: Team}
          is_rich: {type: boolean, derived: credit > 50}
        rules: {modest: credit < 1000}
        identity: {keys: [email], match: {compare: {name: name, town: exact}, link_above: 0.999, never_below: 0.5}}
        ---
        {mapping: crm, object: Member@1, reads: crm, key: id, valid_from: since,
         properties: {number: number, name: name, email: email, town: town, credit: credit, joined: joined,
                      seen: seen, home: home, team: team}}
        ---
        {mapping: web, object: Member@1, reads: web, key: id, properties: {name: name, email: email, town: town}}
        ---
        {object: Team, key: id, properties: {id: {type: integer}, title: {type: text}}}
        ---
        {mapping: teams, object: Team@1, reads: teams, key: id, properties: {id: id, title: title}}
        ---
        {link: members, between: [Team, Member], cardinality: one_to_many, via: Member.team}
        ---
        {link: visits, between: [Member, Team], cardinality: many_to_many,
         properties: {times: {type: integer}, note: {type: text, markings: [personal]}}}
        ---
        {mapping: visits, link: visits, reads: visits, key: [member, team],
         properties: {from_key: member, to_key: team, times: times, note: note}}
        """,
    "ontology/uses.yaml": """
        {action: spend, object: Member@1, parameters: {amount: {type: number, scale: 2}},
         set: {credit: credit - $amount}}
        ---
        {action: move, object: Member@1, parameters: {town: text, home: {type: geometry, required: false}},
         set: {town: $town, home: $home}}
        ---
        {action: assign, object: Member@1, parameters: {team: {type: reference, to: Team}}, set: {team: $team}}
        ---
        {action: join, object: Member@1, creates: true, parameters: {name: text, email: {type: text, required: false}},
         set: {name: $name, email: $email, credit: 0}}
        ---
        {action: leave, object: Member@1, removes: true, when: credit < 50 IS NOT FALSE, otherwise: Pay out first.}
        ---
        {action: found, object: Team@1, creates: true, parameters: {title: text}, set: {title: $title}}
        ---
        {action: visit, link: visits, creates: true, parameters: {times: {type: integer, default: 1}},
         set: {times: $times}}
        ---
        {action: unvisit, link: visits, removes: true}
        ---
        query: in_town
        parameters: {town: text, least: {type: number, scale: 2, default: 0}}
        sql: SELECT number, name, credit FROM objects."Member@1" WHERE town = $town AND credit >= $least ORDER BY 1
        ---
        {query: titles, sql: 'SELECT id, title FROM objects."Team@1" ORDER BY 1'}
        ---
        {role: office, objects: [Member@1, Team@1], markings: [personal], decides: [matches, conflicts],
         actions: [spend, move, assign, join, leave, found, visit, unvisit]}
        ---
        {role: analyst, objects: [Member@1, Team@1], actions: [spend, join]}
        ---
        {role: guest, objects: [Team@1]}
        """,
}


def build_club(scratch):
    scratch.write(CLUB).build()


def path_of(*parts):
    return "/" + "/".join(quote(str(part), safe="@") for part in parts)


class ApiClient:
    def __init__(self, scratch, url, headers):
        self.scratch, self.url = scratch, url
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.headers.update(headers)

    def in_role(self, role, name=None, expires=None):
        """Return a client with a new token."""
        workspace = self.scratch.project._workspace
        name = name or f"{role}-{len(workspace.store.tokens.all())}"
        _, secret = create_token(workspace, name, role, expires)
        return ApiClient(self.scratch, self.url, {"Authorization": f"Bearer {secret}"})

    def send(self, method, path, **options):
        return self.session.request(method, self.url + path, timeout=120, **options)

    def _json(self, response, status):
        assert response.status_code == status, (response.url, response.text)
        assert response.headers["Content-Type"] == ("application/json" if status == 200 else "application/problem+json")
        return response.json()

    def get(self, path, status=200, **query):
        return self._json(self.send("GET", path, params=query), status)

    def post(self, path, status=200, headers=None, **body):
        return self._json(self.send("POST", path, json=body, headers=headers), status)

    def properties(self, type_, key, **query):
        return self.get(path_of("objects", type_, key), **query)["properties"]

    def keys(self, type_, **body):
        return [item["key"] for item in self.post(f"/objects/{type_}/search", **body)["items"]]

    def linked(self, type_, key, link, **query):
        return [item["key"] for item in self.get(path_of("objects", type_, key, "links", link), **query)["items"]]

    def act(self, action, key=None, status=200, **parameters):
        return self.post(f"/actions/{action}", status, key=key, parameters=parameters)

    def objects(self, type_, **body):
        """Return the properties of all objects by key, from all pages."""
        found, page = {}, None
        while True:
            answer = self.post(f"/objects/{type_}/search", page=page, **body)
            found |= {item["key"]: item["properties"] for item in answer["items"]}
            if not (page := answer["next_page"]):
                return found


@contextmanager
def api_of(scratch, role, **options):
    """Serve a project, and yield a client in a role. Its `console` is a client of the same server's console."""
    with serving(scratch, **options) as console:
        client = ApiClient(scratch, f"{console.url}/api/v1", {}).in_role(role)
        client.console = console
        yield client


class Replica:
    """Another system's copy of one type, which follows the change feed."""

    def __init__(self, api, type_, limit=1000):
        self.api, self.type, self.limit = api, type_, limit
        self.objects, self.cursor = {}, None

    def step(self):
        answer = self.api.get(f"/changes/{self.type}", since=self.cursor, limit=self.limit)
        for item in answer["items"]:
            assert (item["key"] in self.objects) == (item["change"] != "added"), item
            if item["change"] in ("added", "changed"):
                self.objects[item["key"]] = item["properties"]
            else:
                del self.objects[item["key"]]
        self.cursor = answer["cursor"]
        return answer

    def catch_up(self):
        """Return the changes by key."""
        changes = {}
        while True:
            answer = self.step()
            changes |= {item["key"]: item["change"] for item in answer["items"]}
            if not answer["has_more"]:
                return changes
