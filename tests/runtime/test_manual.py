import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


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
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})
