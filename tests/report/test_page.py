"""The HTML report, in headless Chromium; and the Markdown analysis."""

import os
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from pytest_msprobe.report import page as html
from tests.support.stored import GELU, copied, sample

RUN = """
def test_sound(msprobe):
    msprobe.wrap(MLP())(torch.randn(8, 32))

def test_wrong(msprobe):
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 32)), nn.Sequential(MLP()), nn.Sequential(nn.Tanh()))
    torch.backends.mkldnn.enabled = not CHANGED
    try:
        with when_changed(KERNELS["tail_unwritten"]()), msprobe.golden(model, exclude="tanh"):
            model(torch.randn(8, 32)).sum().backward()
    finally:
        torch.backends.mkldnn.enabled = True
"""
HOSTILE = "</script><img src=x onerror=alert(1)>`|[a](b)\"'{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None and not os.environ.get("REQUIRE_CHROMIUM"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def opened(browser):
    """Opens a file offline, and fails on any error, dialog or other request."""
    context, events = browser.new_context(offline=True), []

    def open_file(path):
        page, address = context.new_page(), Path(path).absolute().as_uri()
        for kind in ("pageerror", "console", "dialog"):
            page.on(kind, events.append)
        page.on("request", lambda request: request.url == address or events.append(request.url))
        page.goto(address)
        return page

    yield open_file
    context.close()
    assert events == []


def hostile_pair():
    for side in ("target", "bench"):
        for file in copied(f"statistics-mix/{side}", side).rglob("*.json"):
            escaped = HOSTILE.replace('"', '\\"')
            file.write_text(
                file.read_text().replace("gelu", escaped).replace("fc1", escaped).replace("train.py", "<b>x")
            )
    return "target", "bench"


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_a_run(project, opened, workers):
    project.write(RUN).record()
    project.run(*workers, changed=True, separately=bool(workers)).stdout.fnmatch_lines(
        ["report: .msprobe/report.html*"]
    )
    page = opened(project.path / ".msprobe/report.html")
    assert page.locator(".check .test").all_inner_texts() == [
        "test_model.py::test_wrong",
        "test_model.py::test_sound",
    ]
    assert page.inner_text("h2").startswith("gelu (forward)")
    assert page.inner_text(".environment").split()[3:] == ["mkldnn", "True", "False"]
    assert (project.path / page.inner_text(".command").removeprefix("pytest ")).is_dir()

    visible = page.locator(".module:visible").all_inner_texts()
    assert visible == ["model", "0", "1", "0", "fc1", "act", "norm", "fc2", "2"]
    assert page.inner_text(".fault") == "gelu (forward): kernel"

    wrong = page.locator(".spots rect.s0").evaluate_all(
        "cells => cells.map(c => [c.x.baseVal.value, c.y.baseVal.value])"
    )
    assert wrong
    assert all(x >= 48 and y == 7 for x, y in wrong)

    dot, limit = (
        page.locator("circle.failed"),
        page.locator("path.limit").evaluate("path => path.getBBox().y + path.getBBox().height"),
    )
    assert float(dot.get_attribute("cy")) < limit
    names = page.locator(".ops tbody td:nth-child(2)")
    page.fill("input", "LAYER_norm backward")
    assert set(names.all_inner_texts()) == {"1.0.norm/layer_norm.backward"}
    dot.click()
    assert "1.0.act/gelu" in page.inner_text("tr.marked")
    page.click(".module[data-module='1.0.fc1']")
    assert all(name.startswith("1.0.fc1") for name in names.all_inner_texts())
    page.click(".within")
    page.select_option("select", "failed")
    assert names.all_inner_texts() == ["1.0.act/gelu"]


def test_a_passing_run_writes_one_only_on_request_or_over_an_old_one(project):
    project.write(RUN).record()
    project.run()
    assert not (project.path / ".msprobe").exists()
    project.run("--msprobe-out=out")
    assert "2 passed" in (project.path / "out/report.md").read_text()
    project.run(changed=True)
    project.run()
    assert "<title>pytest-msprobe: 2 passed" in (project.path / ".msprobe/report.html").read_text()


def test_a_check_with_no_verdict_is_not_left_out(project, opened):
    project.write(RUN).record("-k", "sound")
    project.write("def test_other(msprobe): raise ValueError('hunter2')", "test_other")
    project.run("--msprobe-out=out")
    text = (project.path / "out/report.md").read_text()
    assert "2 failed, 1 passed" in text
    assert "hunter2" not in text
    assert "is missing" in opened(project.path / "out/report.html").inner_text("body")
    project.run("--msprobe-out=out", "-k", "nothing")
    assert "no checks" in (project.path / "out/report.md").read_text()


def test_names_stay_text(cli, opened):
    cli("compare", *hostile_pair(), "--html", "a.html", code=1)
    page = opened("a.html")
    assert HOSTILE in page.inner_text("h2")
    assert HOSTILE in page.inner_text("tr.failed")
    assert HOSTILE in page.inner_text("nav")
    assert page.locator("img, b:not(.badge)").count() == 0


def test_100_000_ops_put_no_more_into_the_document(cli, opened):
    report = cli.blames(sample("tensor-L1/target"), sample("tensor-L1/bench"))
    sound = next(row for row in report["ops"] if row["status"] == "passed")
    rows = [sound | {"name": f"op{n}", "error": 1e-7, "module": f"layer{n // 1000}"} for n in range(100_000)]
    document = report | {"ops": rows + report["ops"], "test": "large", "text": "", "command": ""}
    Path("a.html").write_text(html.render([document]), "utf-8")
    page = opened("a.html")
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
    assert GELU in page.inner_text("tr.failed")
    assert page.locator("circle.failed").count() == 1
    page.fill("input", "op9999")
    assert page.inner_text(".count").endswith("of 11")
    page.fill("input", "op")
    page.click(".page[data-by='1']")
    assert page.inner_text(".ops tbody td:nth-child(2)") == "op50"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["overflow", sample("two-rank")], 1),
        (["overflow", sample("debug")], 0),
        (["compare", sample("md5-L1/target"), sample("md5-L1/bench")], 1),
        (["compare", sample("tensor-L1/bench"), sample("tensor-L1/bench")], 0),
        (["compare", sample("nan-inf"), sample("tensor-L1/bench")], 1),
        (["compare", sample("mindspore-interrupted", "8.2.1"), sample("mindspore-statistics-mix")], 1),
    ],
)
def test_every_kind_of_verdict(cli, opened, arguments, code):
    cli(*arguments, "--html", "a.html", "--markdown", "a.md", code=code)
    page = opened("a.html")
    assert page.inner_text(".badge") == ("failed" if code else "passed")
    assert page.locator(".ops tbody tr").count() > 0
    assert ("### Evidence" in Path("a.md").read_text()) == bool(code)


def test_the_analysis(project):
    project.write(RUN).record()
    project.run("--msprobe-out=out", changed=True)
    text = (project.path / "out/report.md").read_text()
    assert [line for line in text.splitlines() if line.startswith("###")] == [
        f"### {title}" for title in ("How to reproduce", "Symptom", "Cause", "Evidence")
    ]
    for words in (
        "pytest test_model.py::test_wrong",
        "pytest out/repros/",
        "worst gradient",
        "16 of 512",
        "`mkldnn`",
    ):
        assert words in text
    assert str(project.path) not in text


def test_names_stay_text_in_the_analysis(cli):
    cli("compare", *hostile_pair(), "--markdown", "a.md", code=1)
    rendered = MarkdownIt("commonmark", {"html": True}).enable("table").render(Path("a.md").read_text())
    assert not any(tag in rendered for tag in ("<img", "<a ", "</script", "<b>"))
    assert "<td><code>Functional.&lt;/script&gt;&lt;img src=x onerror=alert(1)&gt;`|[a](b)" in rendered
