import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("graph", {"executors", "hybrid", "llvmlite"}),
        ("executors", {"hybrid", "onnx"}),
        ("hybrid", {"llvmlite"}),
    ],
)
def test_packages_import_in_one_direction(package, forbidden):
    files = list((ROOT / package).rglob("*.py"))
    banned = forbidden | {"tests", "onnxruntime"}
    assert files
    assert not [(path.name, name) for path in files for name in imported_by(path) if name in banned]
