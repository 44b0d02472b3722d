"""The address of a table, at which other engines read it without a catalog, and `forge tables`."""

import json
import shutil
from pathlib import Path

import pytest
from addresses import assert_addresses_agree, rows_at_address
from projects import MORE, ORDERS, Scratch

from forge_dagster import ForgeError
from forge_dagster.store.catalog_tables import address_path
from forge_dagster.store.iceberg.addresses import KEPT_VERSIONS, Addresses
from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.iceberg.metadata import TableMetadata


def folder_of(scratch, name):
    return Path(scratch.project._workspace.store.address_of(name))


def test_the_command_lists_whole_addresses(built_shop):
    address = str(built_shop.root / ".forge/warehouse/tables/datasets/sales")
    lines = [line.split() for line in built_shop.forge("tables").stdout.splitlines()]
    assert [line[0] for line in lines] == ["table", "orders", "people", "sales", "towns", "raw.orders", "raw.people"]
    assert lines[3] == ["sales", "2", address]
    report = json.loads(built_shop.forge("tables", "SALES", "--json").stdout)
    assert report == {"tables": [{"name": "sales", "rows": 2, "address": address}], "warnings": []}
    assert 'Did you mean "sales"?' in built_shop.forge("tables", "sale", status=2).stderr


def test_listing_the_tables_of_a_new_project_creates_no_store(shop):
    assert shop.project.tables().tables == ()
    assert not (shop.root / ".forge/ledger.db").exists()


def test_an_address_never_shows_rejected_rows_and_goes_with_its_table(built_shop):
    before = rows_at_address(built_shop, "sales")
    built_shop.write({"data/orders/2.csv": ORDERS + "5,1,-1,paid\n"}).remove("transforms/towns.sql").build(ok=False)
    assert rows_at_address(built_shop, "sales") == before
    assert_addresses_agree(built_shop, "orders")
    with pytest.raises(FileNotFoundError):
        rows_at_address(built_shop, "towns")


def test_an_address_that_cannot_be_written_is_reported_until_it_can(built_shop):
    hint = folder_of(built_shop, "sales") / "metadata/version-hint.text"
    hint.unlink()
    hint.mkdir()
    assert "its Iceberg table could not follow" in built_shop.write(MORE).build(ok=False)["sales"].error
    assert "sales is published" in built_shop.forge("tables", status=1).stderr
    assert built_shop.project.tables("towns").ok
    hint.rmdir()
    built_shop.build()
    assert_addresses_agree(built_shop, "sales", "towns")


@pytest.mark.parametrize("command", ["tables", "maintain"])
def test_lost_and_outdated_addresses_are_mended(built_shop, command):
    built_shop.write(MORE).build()
    shutil.rmtree(folder_of(built_shop, "towns"))
    (folder_of(built_shop, "sales") / "metadata/version-hint.text").write_text("1")
    (folder_of(built_shop, "orders") / "metadata/version-hint.text").write_text("")
    getattr(built_shop.project, command)()
    assert_addresses_agree(built_shop, "towns", "sales", "orders", "people")


def test_maintain_removes_the_address_of_a_forgotten_table(built_shop):
    (built_shop.root / ".forge/catalog.db").unlink()
    built_shop.project._workspace.store.ledger.clear_mirrored_tables()
    built_shop.remove("transforms/towns.sql").project.build()
    built_shop.project.maintain()
    assert not list(folder_of(built_shop, "towns").rglob("*.*"))
    assert_addresses_agree(built_shop, "sales")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["copied", "restored"])
def test_a_store_in_another_place_gets_addresses_of_its_own(built_shop, tmp_path, way):
    built_shop.write(MORE).build()
    if way == "copied":
        other = built_shop.copy_to(tmp_path / "other")
    else:
        other = Scratch(tmp_path / "other").write({"forge.yaml": "name: shop"})
        built_shop.project.backup(other.root / ".forge")
    shutil.rmtree(built_shop.root / ".forge")
    assert_addresses_agree(other, *(each.name for each in other.project.tables().tables))


def test_a_view_has_no_address(built_shop):
    built_shop.write({"transforms/towns.yaml": "view: true"}).build()
    assert not list(folder_of(built_shop, "towns").rglob("*.*"))
    with pytest.raises(ForgeError, match="computed when it is read"):
        built_shop.project.tables("towns")


def test_versions_only_rise_and_few_are_kept(tmp_path):
    addresses, folder = Addresses(IcebergFiles(None), str(tmp_path)), tmp_path / "tables/datasets/t/metadata"
    for number in range(1, 13):
        addresses.publish("t", TableMetadata(location=str(number)))
        # This is what a kill between the two files leaves.
        (folder / "version-hint.text").write_text(str(number - 1))
    addresses.publish("t", TableMetadata(location="last"))
    assert addresses.read("t").location == "last"
    kept = {f"v{number}.metadata.json" for number in range(14 - KEPT_VERSIONS, 14)}
    assert {file.name for file in folder.iterdir()} == {*kept, "version-hint.text"}


def test_names_that_share_a_folder_of_files_have_different_addresses():
    names = ["objects.P@1", "objects.P_1", "a#b", "a?b", "a_b", "a~23b"]
    assert [address_path(name).rpartition("/")[2] for name in names] == [
        "P@1",
        "P_1",
        "a~23b",
        "a~3fb",
        "a_b",
        "a~7e23b",
    ]
