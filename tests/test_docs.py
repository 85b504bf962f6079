"""The Python snippets in the README and the docs run."""

import re
import warnings
from pathlib import Path

import lightning
import pytest
import torch

import zero_core
from tests.support.accelerate_runs import reset
from tests.support.harness import Tower, adamw
from tests.support.lightning_runs import Module, data
from tests.support.ranks import DEVICE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.skipif(DEVICE != "cpu", reason="the snippets' models are on the CPU")
@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, tmp_path):
    reset()
    model = Tower()
    given = {"model": model, "optimizer": adamw(model.parameters()), "loader": data(), "module": Module(), "rank": 0}
    before = given["module"].net.head.bias.clone()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.chdir(tmp_path)
        patch.setenv("WORLD_SIZE", "1")  # restored afterwards: Lightning deletes it
        exec(SNIPPETS[name], given | {"torch": torch, "lightning": lightning, "zero_core": zero_core})
    assert bool(given["optimizer"].state) == (".step()" in SNIPPETS[name])
    assert given["module"].net.head.bias.equal(before) == (".fit(" not in SNIPPETS[name])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target
