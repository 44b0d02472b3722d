"""People with several e-mail addresses, from two sources."""

CRM = "id,name,emails,since\n"
SHOP = "login,number,email,work_email\n"
PERSON = """
object: Person
key: number
properties:
  number: {type: text}
  name: {type: text}
  emails: {type: text, many: true, pattern: '.+@.+'}
  count: {type: integer, derived: len(emails)}
  domains: {type: text, many: true, derived: "[split_part(email, '@', 2) FOR email IN emails]"}
rules: {few: len(emails) < 6}
"""
PEOPLE = {
    "forge.yaml": "name: t\nsources:\n  crm: {path: crm.csv, mode: snapshot}\n  shop: {path: shop.csv, mode: snapshot}",
    "crm.csv": CRM + "P1,Ada,b@x;a@x;;a@x,2020-01-01\nP1,Ada,b@x;c@y,2021-01-01\nP2,Bo,broken;d@x,\nP3,Cy,,\n",
    "shop.csv": SHOP + "ada,P1,c@y,e@z\nada,P1,f@z,\nbo,P2,,\n",
    "ontology/person.yaml": PERSON,
    "ontology/mappings.yaml": """
        mapping: crm
        object: Person
        reads: crm
        key: id
        valid_from: since
        properties: {number: id, name: name, emails: {sql: "string_split(emails, ';')"}}
        ---
        {mapping: shop, object: Person, reads: shop, key: login,
         properties: {number: number, emails: [email, work_email]}}
        """,
    "ontology/actions.yaml": """
        action: add
        object: Person@1
        parameters: {email: text}
        when: NOT list_contains(emails, $email)
        set: {emails: "list_append(emails, $email)"}
        ---
        action: drop
        object: Person@1
        parameters: {email: text}
        set: {emails: "list_filter(emails, lambda each: each <> $email)"}
        ---
        {action: clear, object: Person@1, set: {emails: null}}
        ---
        {action: register, object: Person@1, creates: true, parameters: {email: text}, set: {emails: $email}}
        """,
}
ADAS = ["b@x", "c@y", "e@z", "f@z"]


def build_people(scratch):
    scratch.write(PEOPLE).build()
