from office import serving
from planted import holders


def test_a_steward_with_the_right_erases_from_the_objects_page(office):
    [path] = [each for each in office.root.glob("ontology/*.yaml") if "role: steward" in each.read_text()]
    office.edit(path, "decides: [matches, conflicts]", "decides: [matches, conflicts, erasures]").build()
    key, email = office.rows("SELECT #1::TEXT, email FROM objects.Person WHERE email IS NOT NULL ORDER BY 1")[0]
    with serving(office, proxy=True) as console:
        clerk, steward = console.as_user("bob", "clerk"), console.as_user("ann", "steward")
        assert "Erase this" not in clerk.get("/object/Person", key=key).text
        clerk.get("/erase/Person", 403, key=key)
        assert "Erase this Person" in steward.get("/object/Person", key=key).text
        form = steward.get("/erase/Person", key=key).form("erase")
        assert "cannot be undone" in steward.post("erase", form, reason="Request").text
        assert "on record as erasure 1" in steward.post("erase", form, reason="Request", understood="on").text
        steward.get("/object/Person", 404, key=key)
    assert office.rows("SELECT erased_by, reason FROM forge.erasures") == [("ann", "Request")]
    assert holders(office.root / ".forge", email) == []
