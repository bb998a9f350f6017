"""Runs the Python in the manual. A page's snippets form one program."""

import re

import pytest

from servers import serving
from support import ROOT


@pytest.mark.parametrize(("page", "needs"), [("python.md", "torch"), ("integration.md", "transformers")])
def test_the_snippets_run(page, needs, monkeypatch):
    pytest.importorskip(needs)
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    assert snippets
    names = {}
    with serving("context", 2) as context, serving("generation", 1) as generation:
        monkeypatch.setenv("CONTEXT_URLS", " ".join(context))
        monkeypatch.setenv("GENERATION_URLS", " ".join(generation))
        for number, snippet in enumerate(snippets, 1):
            exec(compile(snippet, f"snippet {number} of {page}", "exec"), names)
