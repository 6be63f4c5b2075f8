"""Imports run one way, and the docs' links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STEPS = [
    {"errors", "progress", "wording", "groups", "matching", "threads"},
    {"files", "forms"},
    {"sources"},
    {"formats"},
    {"layouts"},
    {"checkpoint"},
    {"detect"},
    {"params", "compute", "trained"},
    {"activations"},
    {"checks", "verify", "diff"},
    {"views"},
    {"cli"},
]
STEP_OF = {part: step for step, parts in enumerate(STEPS) for part in parts}


@pytest.mark.parametrize("part", sorted(STEP_OF))
def test_a_part_imports_only_earlier_ones(part):
    files = [*ROOT.glob(f"ffn_inspect/{part}.py"), *ROOT.glob(f"ffn_inspect/{part}/**/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = [node.module.split(".") for node in nodes if isinstance(node, ast.ImportFrom)]
    used = {module[1] for module in modules if module[0] == "ffn_inspect" and len(module) > 1} - {part}
    assert files
    assert {other for other in used if STEP_OF[other] >= STEP_OF[part]} == set()
    assert not {module[0] for module in modules} & {"fixtures", "tools", "benchmarks"}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_page_and_heading(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        text = target.read_text("utf-8") if target.is_file() and target.suffix == ".md" else ""
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
        if not target.is_file() or anchor not in {"", *anchors}:
            broken.append((file, anchor))
    assert broken == []
