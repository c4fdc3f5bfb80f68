"""The code in the README, the manual and the notebook runs."""

import json
import re
from pathlib import Path

import pytest

from combs_jax.convert.families import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(path):
    if path.suffix == ".ipynb":
        cells = [
            "".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"
        ]
        return [cell for cell in cells if not cell.startswith("%pip")]
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.usefixtures("smollm2")
@pytest.mark.parametrize(
    "path", [path for path in [*PAGES, *ROOT.glob("examples/*.ipynb")] if code_of(path)], ids=lambda path: path.name
)
def test_the_code_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names, families = {"__name__": "__main__"}, dict(FAMILIES)
    try:
        for index, block in enumerate(code_of(path)):
            exec(compile(block, f"{path.name}, block {index + 1}", "exec"), names)
    finally:
        FAMILIES.clear()
        FAMILIES.update(families)
    assert "cj" in names


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL))
    assert not [target for target in targets if not (path.parent / target).exists()]
