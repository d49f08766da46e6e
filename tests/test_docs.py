"""Every `python`, `bash` and `js` block of the README and docs/ runs, and every relative link leads somewhere.

A page's blocks run in order against a live service, in a folder that has only the reader's own `photo.png`. Its Python
blocks share one interpreter. Commands that cannot run here, such as installs, belong in `sh` blocks.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from harness.server import REPOSITORY, environment
from tests.programs import require

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
DOCUMENTED_URL = "http://127.0.0.1:8000"
PROGRAMS = {"python": [], "bash": ["bash"], "js": ["node"]}  # for each language that is run
PAGE_SECONDS = 600

RUNNER = """
import json, subprocess, sys

shells = {"bash": ["bash", "-euo", "pipefail", "-c"], "js": ["node", "--input-type=module", "--eval"]}
namespace = {"__name__": "__main__"}
for place, language, code in json.load(sys.stdin):
    print("running", place, flush=True)
    if language == "python":
        exec(compile(code, place, "exec"), namespace)
    elif subprocess.run([*shells[language], code]).returncode:
        sys.exit(f"{place} failed")
"""
# Plain curl exits with 0 on a refusal, which would let a stale request pass.
STRICT_CURL = 'curl() { [[ $* == *--fail* ]] || set -- --fail "$@"; command curl "$@"; }'


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def snippets_of(page):
    fences = [token for token in tokens_of(page) if token.type == "fence" and token.info in PROGRAMS]
    return [(f"{page.name}:{fence.map[0] + 1}", fence.info, fence.content) for fence in fences]


def run_page(page, url, folder):
    for _, language, code in snippets_of(page):
        require(*PROGRAMS[language], *re.findall(r"\bcurl\b", code)[:1])
    shutil.copy(REPOSITORY / "docs/explorer.png", folder / "photo.png")
    (prelude := folder / ".prelude").write_text(STRICT_CURL)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(snippets_of(page)).replace(DOCUMENTED_URL, url),
        env=environment({"OPSERVE_URL": url, "PATH": path, "BASH_ENV": str(prelude)}),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PAGE_SECONDS,
    )


def anchors_of(page):
    tokens = tokens_of(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    for link in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in inline)):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if parts.scheme:
            continue
        if not target.exists() or (
            parts.fragment and target.suffix == ".md" and parts.fragment not in anchors_of(target)
        ):
            yield link


def as_case(page):
    needs_torch = any(re.search(r"^\s*(import|from) \S*torch\b", code, re.M) for _, _, code in snippets_of(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.parity] if needs_torch else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if snippets_of(page)])
def test_snippets_run(page, server_url, tmp_path):
    done = run_page(page, server_url, tmp_path)
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "assert earlier == 2"),
        ("bash", "false | cat\ntrue"),
        ("bash", f"curl {DOCUMENTED_URL}/maxpool2d -d '{{}}'"),
        ("js", "await Promise.reject(new Error())"),
    ],
)
def test_a_wrong_snippet_is_caught(language, code, server_url, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nearlier = 1\n```\n```{language}\n{code}\n```\n")
    done = run_page(page, server_url, tmp_path)
    assert done.returncode == 1
    assert "running page.md:4" in done.stdout


def test_a_wrong_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[ok](page.md#a-b-c) [gone](gone.md) [renamed](#other) ![lost](lost.png)")
    assert list(broken_links(page)) == ["gone.md", "#other", "lost.png"]
