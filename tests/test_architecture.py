import ast
import re
from pathlib import Path

import pytest

import combs_jax as cj
from combs_jax.convert.families import FAMILIES

PACKAGE = Path(cj.__file__).parent
# Each part may import from the levels before its own.
LEVELS = [
    "errors tracing progress",
    "spec quant text",
    "weights",
    "memory",
    "params",
    "sharding",
    "quantization",
    "cache",
    "kernels",
    "model",
    "convert generation",
    "evaluation research",
    "cli",
    "__init__ __main__",
]
LEVEL = {part: index for index, parts in enumerate(LEVELS) for part in parts.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "combs_jax" and name[1] != "__version__")


def test_imports_point_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        wrong += [(path.name, part) for part in imported_parts(path) if part != own and LEVEL[part] >= LEVEL[own]]
    assert not wrong


def test_the_decoder_knows_no_family():
    names = re.compile("|".join(rf"\b{name}\b" for name in FAMILIES), re.IGNORECASE)
    assert not [path.name for path in (PACKAGE / "model").glob("*.py") if names.search(path.read_text())]


@pytest.mark.parametrize("name", cj.__all__)
def test_each_public_name_has_a_docstring(name):
    assert getattr(cj, name).__doc__
