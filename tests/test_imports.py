from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("forge_dagster", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # This raises CycleError, which names the modules.
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("forge_dagster.core.errors") < order.index("forge_dagster.project")
