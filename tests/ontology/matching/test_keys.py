import pytest
from people import groups
from things import declare, deliver, failing

from forge_dagster import ForgeError

FIRMS = """
    object: Firm
    key: number
    properties:
      number: {type: text}
      vat: {type: text}
      name: {type: text, resolve: {leading: [crm]}}
      parent: {type: reference, to: Firm}
    identity: {keys: [vat], crosswalk: walk, max_shared: 3}
    ---
    {mapping: crm, object: Firm, reads: crm, key: id, properties: {number: no, vat: vat, name: name, parent: parent}}
    ---
    {mapping: shop, object: Firm, reads: shop, key: id, properties: {vat: vat, name: name}}
    ---
    {link: owns, between: [Firm, Firm], cardinality: one_to_many, via: Firm.parent}
    """
CRM, SHOP, WALK = "id,no,vat,name,parent", "id,vat,name", "left_record,right_record"


def declare_firms(scratch):
    crm, shop = f"{CRM} a,5,DE1,Acme, b,6,,Bolt,5", f"{SHOP} x,DE1,acme y,~,bolt"
    return declare(scratch, FIRMS, crm=crm, shop=shop, walk=WALK)


def build_firms(scratch):
    declare_firms(scratch).build()


@pytest.fixture(autouse=True)
def always_incremental(monkeypatch):
    monkeypatch.setattr("forge_dagster.pipeline.context.MAX_CHANGE_IN_SMALL_TABLE", 1000)


@pytest.fixture
def firms(scratch):
    return declare_firms(scratch)


def events(firms):
    return firms.rows("SELECT event, left_record, right_record, method FROM forge.merges ORDER BY happened_at, 1, 2, 3")


def test_identifiers_and_the_crosswalk_merge_but_blanks_and_placeholders_do_not(firms):
    shop = f"{SHOP} x,~DE1,acme y,~,bolt z,~, p,DE000, q,DE000, " + " ".join(f"{n},DE9," for n in range(4))
    build = deliver(firms, shop=shop, walk=f"{WALK} shop:y,crm:b shop:y,crm:nobody").build()
    assert {key: records for key, records in groups(firms, "Firm").items() if " " in records} == {
        "5": "a x",
        "6": "b y",
    }
    assert failing(build, "objects.Firm") == {"placeholders": 2, "crosswalk": 1}
    assert [row["subject"] for row in build.check("objects.Firm", "placeholders").sample] == ["vat DE000", "vat DE9"]
    assert events(firms) == [("merge", "crm:a", "shop:x", "key"), ("merge", "crm:b", "shop:y", "crosswalk")]
    assert firms.value("SELECT evidence[1].left_value FROM forge.merges WHERE method = 'key'") == "DE1"


@pytest.mark.slow
def test_the_older_key_wins_references_follow_and_a_split_gives_everything_back(built):
    firms = built(build_firms)
    deliver(firms, crm=f"{CRM} a,5,DE1,Acme, b,6,,Bolt,1 c,1,DE2,Cog,").build()
    apart = firms.rows("FROM objects.Firm ORDER BY 1")
    decision = firms.project.confirm_match("Firm", "shop:x", "crm:c", reason="Renamed")
    merged = firms.build()
    assert (merged["objects.Firm"].mode, merged["objects.Firm"].reason) == ("incremental", "a new decision")
    assert groups(firms, "Firm") == {"5": "a c x", "6": "b", "shop:y": "y"}
    assert firms.rows("FROM links.owns") == [("5", "6")]
    assert firms.project.show("Firm", "1").key == "5"
    assert firms.rows("SELECT value FROM statements.Firm WHERE object = '5' AND property = 'number' AND in_force") == [
        ("5",)
    ]
    firms.project.undo(decision)
    firms.build()
    assert firms.rows("FROM objects.Firm ORDER BY 1") == apart
    assert firms.rows("FROM links.owns", known_at=merged.report.run) == [("5", "6")]
    assert events(firms)[1:] == [("merge", "crm:c", "shop:x", "decision"), ("split", "crm:c", "shop:x", "decision")]
    firms.build(full=True)
    assert len(events(firms)) == 3
    assert firms.project.verify("Firm", "owns").ok


@pytest.mark.slow
def test_only_a_merge_changes_a_key(firms):
    deliver(firms, crm=CRM, shop=f"{SHOP} x,DE1,acme").build()
    deliver(firms, shop=f"{SHOP} x,DE1,acme a,DE1,").build()
    assert groups(firms, "Firm") == {"shop:x": "a x"}
    deliver(firms, shop=f"{SHOP} a,DE1,").build(full=True)
    assert groups(firms, "Firm") == {"shop:x": "a"}
    deliver(firms, crm=f"{CRM} c,5,DE1,, d,,,,shop:x").build()
    assert firms.rows("FROM links.owns") == [("5", "crm:d")]
    deliver(firms, crm=f"{CRM} d,7,,,shop:x e,8,,,crm:d").build()
    assert groups(firms, "Firm") == {"5": "a", "7": "d", "8": "e"}
    assert firms.rows("FROM links.owns ORDER BY 1") == [("5", "7"), ("7", "8")]
    assert firms.project.verify("Firm", "owns").ok


def test_a_corrected_key_stays_as_an_alias(built):
    firms = built(build_firms)
    deliver(firms, crm=f"{CRM} a,9,DE1,Acme, b,6,,Bolt,5").build()
    assert (firms.rows("FROM links.owns"), len(events(firms))) == ([("9", "6")], 1)
    assert firms.project.verify("Firm", "owns").ok


def test_a_rejection_beats_identifiers_also_through_third_records(firms):
    deliver(firms, shop=f"{SHOP} x,DE1, y,DE1,", walk=f"{WALK} shop:y,shop:x").build()
    firms.project.reject_match("Firm", "crm:a", "shop:x")
    firms.build()
    assert groups(firms, "Firm") == {"5": "a", "6": "b", "shop:x": "x y"}


def test_a_contradiction_is_refused_with_its_chain(firms):
    deliver(firms, crm=f"{CRM} a,5,,, b,6,,, c,6,,,").build()
    project = firms.project
    project.confirm_match("Firm", "crm:a", "shop:x")
    project.reject_match("Firm", "shop:x", "crm:b")
    chain = (
        "shop:x were confirmed in decision 1; crm:b and shop:x were rejected in decision 2; crm:b and crm:c give the"
    )
    assert chain in firms.forge("match", "confirm", "Firm", "crm:a", "crm:c", status=1).stderr
    for call, records, message in [
        (project.reject_match, ("crm:b", "crm:c"), "give the same key 6. Correct the key"),
        (project.reject_match, ("crm:a", "shop:x"), "confirmed in decision 1. Undo"),
        (project.confirm_match, ("shop:x", "crm:a"), "confirmed this pair already"),
        (project.confirm_match, ("crm:a", "crm:a"), "one record twice"),
        (project.confirm_match, ("crm:a", "y"), 'no record "y"'),
    ]:
        with pytest.raises(ForgeError, match=message):
            call("Firm", *records)
    assert failing(deliver(firms, crm=f"{CRM} a,6,,, b,6,,,").build(), "objects.Firm") == {"decisions": 1}


@pytest.mark.slow
def test_a_decided_conflict_stays_decided_when_its_objects_merge(firms):
    rows = f"{CRM} a,5,DE1,, b,6,DE2,, c,7,DE3,,5 c,7,DE3,,6"
    deliver(firms, crm=f"{CRM} o,1,,, p,2,,,").build()
    deliver(firms, crm=f"{rows} o,1,,, p,2,,,").build()
    firms.project.resolve_conflict(firms.value("SELECT id FROM forge.conflicts"), choose="6", reason="Sold")
    deliver(firms, crm=f"{rows} o,1,DE2,, p,2,DE3,,").build()
    assert (firms.rows("FROM links.owns"), firms.rows("FROM forge.conflicts")) == ([("1", "2")], [])


def test_an_abort_on_the_first_build_shows_its_check(firms):
    firms.edit("ontology/t.yaml", "reads: shop", "reads: shop, on_invalid: abort")
    build = deliver(firms, shop=f"{SHOP} ,DE1,acme").build(ok=False)
    assert "valid_shop" in build["objects.Firm"].error
    assert deliver(firms, shop=f"{SHOP} x,DE1,acme").build()["objects.Firm"].rows == 2
