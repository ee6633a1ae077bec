"""Imports only go down the layers, and importing the package loads no GPU library."""

import ast
import re
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import cudnnfuse
from cudnnfuse._api import registered

PACKAGE = Path(cudnnfuse.__file__).parent
LAYERS = [  # top first
    "__main__",
    "_cli",
    "__init__",
    "_compare",
    "_warmup",
    "_rewrite",
    "_api",
    "_autograd",
    "_ops",
    "_kernels",
    "_ir",
    "_planning",
    "_formats",
    "_runtime",
    "_torch_private",
]


def imported_modules(file):
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "file", sorted(PACKAGE.rglob("*.py")), ids=lambda file: str(file.relative_to(PACKAGE))
)
def test_imports_only_go_down(file):
    own = LAYERS.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    for module in imported_modules(file):
        top, _, rest = module.partition(".")
        if top == "cudnnfuse":
            name = rest.partition(".")[0]
            layer = name if name in LAYERS else "__init__"
            assert LAYERS.index(layer) >= own, f"{module} is above {LAYERS[own]}"


def test_importing_loads_no_gpu_library_and_no_compiler():
    program = (
        "import sys, torch; before = set(sys.modules); import cudnnfuse;"
        "print(torch.cuda.is_initialized(), *(set(sys.modules) - before))"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    is_initialised, *modules = run.stdout.split()
    assert is_initialised == "False"
    assert [m for m in modules if m.split(".")[0] in ("cuda", "cudnn") or "_dynamo" in m] == []


def test_no_two_headers_share_a_name():
    """They include each other by their bare names."""
    names = [path.name for path in PACKAGE.rglob("*.cuh")]
    assert len(names) == len(set(names))


def test_only_the_documented_names_are_public():
    public = {name for name in dir(cudnnfuse) if not name.startswith("_")}
    assert public == set(cudnnfuse.__all__)
    manual = "".join(page.read_text("utf-8") for page in PACKAGE.parent.glob("docs/*.md"))
    in_code = set(re.findall(r"(?:`|cudnnfuse\.)(\w+)[`(]", manual))
    assert public - in_code == set()


def test_the_revision_covers_all_the_code_behind_the_operators(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "cudnnfuse", ignore=shutil.ignore_patterns("*.pyc"))
    program = "from cudnnfuse._api import registered; print(registered.FUSED_NORM)"
    with (copy / "_autograd" / "function.py").open("a") as file:
        file.write("\n")
    changed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert changed.startswith("cudnnfuse.fused_norm_")
    assert changed.strip() != str(registered.FUSED_NORM)
