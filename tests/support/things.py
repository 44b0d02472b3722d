"""Small ontologies over CSV files, each of which is a source in snapshot mode."""

import textwrap

STAFF = """
    object: Employee
    key: number
    properties:
      number: {type: integer}
      team: {type: reference, to: Team}
      boss: {type: reference, to: Employee}
      desk: {type: reference, to: Desk}
    ---
    {object: Team, key: code, properties: {code: {type: text}, lead: {type: reference, to: Employee}}}
    ---
    {object: Desk, key: code, properties: {code: {type: text}}}
    ---
    {link: reports, between: [Employee, Employee], cardinality: one_to_many, via: Employee.boss}
    ---
    {link: sits_at, between: [Employee, Desk], cardinality: one_to_one, via: Employee.desk}
    ---
    link: advises
    between: [Employee, Team]
    cardinality: many_to_many
    properties: {hours: {type: integer, min: 1}, days: {type: number, derived: hours / 8}}
    ---
    mapping: hr
    object: Employee
    reads: hr
    key: id
    properties:
      {number: no, team: {column: [site, team], keyed_by: org}, boss: {column: boss, keyed_by: hr}, desk: desk}
    ---
    {mapping: org, object: Team, reads: org, key: [site, id],
     properties: {code: code, lead: {column: lead, keyed_by: hr}}}
    ---
    {mapping: plan, object: Desk, reads: plan, key: code, properties: {code: code}}
    ---
    mapping: advice
    link: advises
    reads: advice
    key: id
    valid_from: since
    valid_to: until
    properties: {from_key: {column: who, keyed_by: hr}, to_key: team, hours: hours}
    """
HR, ADVICE = "id,no,site,team,boss,desk", "id,who,team,hours,since,until"


def declare(scratch, ontology, **files):
    sources = "".join(f"  {name}: {{path: {name}.csv, mode: snapshot}}\n" for name in files)
    scratch.write({"forge.yaml": f"name: t\nsources:\n{sources}", "ontology/t.yaml": textwrap.dedent(ontology)})
    return deliver(scratch, **files)


def deliver(scratch, **files):
    """Spaces part the lines."""
    return scratch.write(
        {f"{name}.csv": "\n".join(text.split()).replace("~", " ") + "\n" for name, text in files.items()}
    )


def failing(build, dataset):
    return {check.name: check.failing_rows for check in build[dataset].checks if not check.passed}


def declare_staff(scratch):
    return declare(
        scratch,
        STAFF,
        hr=f"{HR} a,1,n,t,,D1 b,2,n,t,a,D2",
        org="site,id,code,lead n,t,Ops,a",
        plan="code D1 D2 D3",
        advice=f"{ADVICE} 1,b,Ops,4,2024-01-01,2024-07-01 1,b,Ops,8,2024-07-01,",
    )
