import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import models

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def blocks_of(page, language="python"):
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    return blocks


@pytest.mark.parametrize(
    "page",
    [
        "api.md",
        "options.md",
        "asyncio.md",
        "shapes.md",
        "building-graphs.md",
        "onnxruntime.md",
        "file-format.md",
        "embedding.md",
    ],
)
def test_the_code_on_a_page_runs(page):
    exec(compile("\n".join(blocks_of(page)), page, "exec"), {})


def test_getting_started_runs(monkeypatch):
    files = {name: str(models.minilm(name)) for name in ("onnx/model.onnx", "tokenizer.json")}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name: files[name])
    test_the_code_on_a_page_runs("getting-started.md")


def test_the_extensions_work(tmp_path):
    for package in ("graph", "executors", "hybrid"):
        shutil.copytree(ROOT / package, tmp_path / package)
    program = ""
    for block in blocks_of("extending.md"):
        if block.startswith("# "):
            with (tmp_path / block.split()[1]).open("a", encoding="utf-8") as file:
                file.write(block)
        else:
            program += block
    for block in blocks_of("extending.md", "diff"):
        heading, hunks = block.split("\n", 1)
        path = tmp_path / heading.split()[1]
        for hunk in hunks.split("...\n"):
            old, new = (re.sub(rf"(?m)^({mark})", "", hunk) for mark in (r"\+.*\n| ", r"[+ ]"))
            path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True, timeout=120)
