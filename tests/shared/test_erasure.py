import pytest
from planted import TWO_PEOPLE, holders

pytestmark = pytest.mark.shared


@pytest.mark.parametrize("scratch", ["sql", "rest"], indirect=True)
def test_neither_the_bucket_nor_the_database_holds_an_erased_person(scratch, tmp_path):
    site, copy = scratch.site, tmp_path / "copy"
    copy.mkdir()

    def left():
        for file in copy.iterdir():
            file.unlink()
        for number, key in enumerate(site.files()):
            content = site.seaweed.client.get_object(Bucket="lake", Key=key)["Body"].read()
            (copy / f"{number}-{key.rpartition('/')[2]}").write_bytes(content)
        for schema, table in site.sql("SELECT schemaname, relname FROM pg_stat_user_tables"):
            (copy / table).write_text(str(site.sql(f'SELECT t::TEXT FROM "{schema}"."{table}" t')))
        return holders(copy, "Quillfeather") + holders(scratch.root / ".forge", "Quillfeather")

    scratch.source("path: data/*.csv, key: [id]", TWO_PEOPLE).build()
    scratch.forge("act", "rename", "1", "--set", "name=Quillfeather-Ott")
    scratch.build()
    assert left()
    scratch.project.erase("Person", "1", reason="Request")
    assert left() == []
    scratch.build(full=True)
    assert scratch.rows("FROM objects.Person") == [("2", "VOSS")]
    scratch.forge("verify")
