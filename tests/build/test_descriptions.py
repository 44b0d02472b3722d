from projects import MORE

DOCUMENTED = "tags: [finance]\ndescriptions: {AMOUNT: 'Gross, in euros.'}\n"


def shown(shop, name):
    table = shop.project.catalog().load_table(f"datasets.{name}")
    return table.schema().find_field("amount").doc, table.properties.get("forge.tags")


def test_descriptions_and_tags_reach_iceberg_without_a_rebuild_and_outlast_updates(built_shop):
    shop = built_shop.write({"transforms/sales.yaml": DOCUMENTED, "transforms/orders.yaml": DOCUMENTED})
    assert shop.status()["orders"] == ("unchecked", "descriptions or tags changed")
    assert shop.build().having("built") == set()
    assert shop.status() == {}
    assert shop.write(MORE).build()["towns"].mode == "incremental"
    assert shown(shop, "sales") == shown(shop, "orders") == ("Gross, in euros.", '["finance"]')
    assert shop.project.verify().ok
    shop.remove("transforms/sales.yaml").build()
    assert shown(shop, "sales") == (None, "[]")


def test_a_description_of_no_column_is_a_warning(built_shop):
    warnings = built_shop.write({"transforms/sales.yaml": "descriptions: {amout: Gross}"}).project.check()
    said = 'transforms/sales.yaml:1: sales has no column "amout" to describe. Did you mean "amount"?'
    assert said in map(str, warnings)
