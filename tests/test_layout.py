"""What keeps the source readable, beyond the layers that import-linter checks."""

import ast
from collections import Counter
from pathlib import Path

import grimp
import networkx as nx

SOURCE = Path(__file__).parents[1] / "bngraph"


def type_names(path):
    for node in ast.parse(path.read_text()).body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        name = node.name if isinstance(node, ast.ClassDef) else getattr(targets[0], "id", "")
        if name[:1].isupper() and not name.isupper():
            yield name


def test_a_types_name_has_one_meaning():
    # timm's layers keep timm's names, which stored models hold.
    paths = (path for path in SOURCE.rglob("*.py") if path.name != "timm_layers.py")
    counts = Counter(name for path in paths for name in type_names(path))
    assert [name for name, count in counts.items() if count > 1] == []


def test_imports_have_no_cycles():
    imports = grimp.build_graph("bngraph", cache_dir=None)
    graph = nx.DiGraph(
        (module, other)
        for module in imports.modules - {"bngraph"}
        for other in imports.find_modules_directly_imported_by(module)
    )
    # PyTorch makes converting a model a class method of the layer.
    graph.remove_edge("bngraph.torch.layers", "bngraph.torch.conversion")
    assert list(nx.simple_cycles(graph)) == []
