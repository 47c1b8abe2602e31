"""The module graph of `tome`, including deferred and type-only imports, has no cycle."""

import graphlib

import grimp


def test_modules_form_no_import_cycle():
    graph = grimp.build_graph("tome", cache_dir=None)
    # `tome/__init__.py` imports its exports lazily, by design.
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"tome"}}
    assert len(list(graphlib.TopologicalSorter(dependencies).static_order())) >= len(dependencies) > 100
