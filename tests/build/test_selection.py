import pytest
from projects import SHOP

from forge_dagster import ForgeError

TAGS = {
    "transforms/people.yaml": "tags: crm",
    "transforms/a+.sql": "SELECT 1 AS n",
    "transforms/a+.yaml": "tags: [crm]",
}


def tagged(scratch):
    scratch.write(SHOP | TAGS).build()


@pytest.mark.parametrize(
    ("names", "exclude", "selected"),
    [
        (["orders+"], [], {"orders", "sales", "towns"}),
        (["+sales"], [], {"orders", "sales"}),
        (["+Sales+"], ["orders"], {"sales", "towns"}),
        (["tag:CRM"], [], {"people", "a+"}),
        (["tag:crm+", "sales"], "a+", {"people", "towns", "sales"}),
        ([], ["+towns"], {"a+"}),
        (["sales"], ["sales"], set()),
    ],
)
def test_selectors(built_once, names, exclude, selected):
    statuses = built_once(tagged).project.status(*names, exclude=exclude)
    assert {status.name for status in statuses} == selected


def test_a_misspelt_selector_is_refused(built_once):
    project = built_once(tagged).project
    with pytest.raises(ForgeError, match='No dataset has the tag "crn"'):
        project.status("tag:crn")
    with pytest.raises(ForgeError, match='Did you mean "sales"'):
        project.status(exclude="sale+")


def test_an_excluded_dataset_is_left_alone_even_if_others_read_it(built):
    shop = built(tagged).write({"data/people/2.csv": "id,name,town\n1,Ada,Ulm\n"})
    report = shop.project.build("towns", exclude="tag:crm")
    assert {each.name for each in report.datasets} == {"orders", "sales", "towns"}
    assert shop.status()["people"][0] == "stale"
    assert [each.name for each in shop.project.verify("orders+", exclude="+sales").datasets] == ["towns"]
    assert shop.project.expect(exclude="sales").datasets == ()
    assert shop.project.test(exclude="tag:crm+").untested == ("sales",)
