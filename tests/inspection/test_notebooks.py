import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests import models

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["partitions-and-costs", "control-flow", "slow-or-wrong"])
def test_a_notebook_runs_and_shows_a_page(name, tmp_path, monkeypatch):
    if name == "partitions-and-costs":
        models.minilm()  # skips where it cannot be downloaded
    monkeypatch.setenv("PYTHONPATH", str(DOCS.parent))
    notebook = nbformat.read(DOCS / "notebooks" / f"{name}.ipynb", 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs)


def test_the_code_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(
        r"```python\n(.*?)```", (DOCS / "inspecting.md").read_text(encoding="utf-8"), re.DOTALL
    )
    exec(compile("\n".join(blocks), "inspecting.md", "exec"), {})
    assert (tmp_path / "trace.json").exists()
