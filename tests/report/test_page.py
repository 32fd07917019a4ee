"""report.html, as a real browser shows it."""

import base64
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import planted
import pytest
from onnx import helper, numpy_helper

import opvet
from opvet._judge import Mismatch
from opvet._report.page import write_page
from opvet._report.page.picture import picture

HOSTILE = (
    "<script>window.pwned = 1</script>",
    '"><img src=x onerror="window.pwned = 1">\n\'[/red] {{ 7 * 7 }}',
    "--></pre></title></style>\u202e&amp;",
)


def _model(path):
    weight = numpy_helper.from_array(np.arange(36, dtype=np.float32).reshape(2, 2, 3, 3), "w")
    nodes = [
        helper.make_node("Abs", ["x"], ["a"], HOSTILE[0]),
        helper.make_node("Conv", ["a", "w"], ["b"], HOSTILE[1], pads=[1, 2, 1, 2]),
        helper.make_node("Sqrt", ["b"], ["y"], HOSTILE[2]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [1, 2, 6, n]) for name, n in (("x", 6), ("y", 8)))
    graph = helper.make_graph(nodes, "g", [x], [y], [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    fault = planted.preload(folder, "ort_conv_unequal_padding")
    return opvet.verify(_model(folder / "model.onnx"), preload=fault, out=folder / "run")


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a copy of a folder's page that has nothing beside it. It may log no error and fetch nothing."""
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(120_000)
    page, trouble = context.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    def show(folder):
        (tmp_path / "sent").mkdir()
        shutil.copy(folder / "report.html", tmp_path / "sent")
        page.goto((tmp_path / "sent" / "report.html").as_uri())
        return page

    yield show
    context.close()
    assert not trouble


def test_a_finding_has_its_facts_picture_remedy_and_a_repro_that_runs_when_copied(verified, show, tmp_path):
    page, (finding,) = show(verified.folder), verified.findings
    card = page.locator(".finding")
    facts = (finding.trigger, finding.neighbour.split(". ")[0], finding.pattern.replace("`", ""))
    for text in (*facts, *(f"--option {k}={v}" for k, v in finding.switch.items()), "opvet repair"):
        assert text and text in card.inner_text()
    assert card.locator("svg.map path.all").first.is_visible()

    page.get_by_label("Copy the repro").click()
    page.get_by_text("Copied").wait_for(state="attached")
    (tmp_path / "repro.py").write_text(page.evaluate("navigator.clipboard.readText()"))
    link = page.locator("a[download='model.onnx']").get_attribute("href")
    (tmp_path / "model.onnx").write_bytes(base64.b64decode(link.partition(",")[2]))
    assert subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True).returncode == 1

    heights = [bar.bounding_box()["height"] for bar in page.locator(".bars i").all()]
    assert len(heights) == 3 and heights[1] > 3 * max(heights[0], heights[2])
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_hostile_names_stay_text(verified, show, tmp_path):
    names = show(verified.folder).locator("#nodes td.name")
    spelt = [name.replace("\n", "\\n").replace("\u202e", "\\u202e") for name in HOSTILE]
    assert names.all_text_contents() == spelt
    assert spelt[1] in names.page.locator(".bars a").nth(1).get_attribute("title")
    assert names.page.evaluate("[window.pwned, document.scripts.length, document.images.length]") == [
        None,
        1,
        0,
    ]


def test_hostile_text_in_any_field_stays_text(verified, show, tmp_path):
    text = "".join(HOSTILE)
    fields = ("id", "trigger", "pattern", "reason", "neighbour", "control", "expected", "actual")
    finding = replace(verified.findings[0], **dict.fromkeys(fields, f"`{text}`"), switch={text: text})
    finding = replace(finding, ops=(text,), case=(text,), notes=(text,))
    lists = dict.fromkeys(("summary", "notes", "preloads", "precision"), (text,))
    tables = {key: {text: text} for key in ("versions", "environment", "options")}
    details = {"model": {"path": f"{text}.onnx"}}
    write_page(
        tmp_path, replace(verified, backend=text, findings=(finding,), details=details, **lists, **tables)
    )
    page = show(tmp_path)
    assert page.evaluate("[window.pwned, document.scripts.length, document.images.length]") == [None, 1, 0]
    assert HOSTILE[0] in page.title() and HOSTILE[0] in page.locator(".case").inner_text()


def test_search_and_filters_narrow_the_findings(verified, show, tmp_path):
    first = verified.findings[0]
    second = replace(first, id="other", verdict="imprecise", trigger="rows >= 1025", known=True)
    write_page(tmp_path, replace(verified, findings=(first, second)))
    page = show(tmp_path)

    def shown():
        return page.locator(".finding:visible .id").all_text_contents()

    assert shown() == [first.id, "other"]
    page.get_by_role("searchbox").fill("1025 ROWS")
    assert shown() == ["other"]
    page.get_by_role("checkbox", name="known").uncheck()
    assert shown() == [] and page.get_by_text("No finding matches").is_visible()
    page.locator(".bars a[href]").click()
    assert shown() == [first.id, "other"]
    page.get_by_role("checkbox", name="wrong").uncheck()
    assert shown() == ["other"]


def test_a_sweep_has_its_coverage_grid(show, tmp_path):
    report = opvet.sweep(ops="Relu,Neg", dtypes="float32", cases=30, out=tmp_path / "run")
    page = show(report.folder)
    assert page.locator("h1").inner_text() == "Nothing wrong."
    page.get_by_role("searchbox").fill("relu")
    kinds = page.locator(".grid thead th").all_text_contents()[1:]
    counts = page.locator(".grid .item:visible td").all_text_contents()
    judged = json.loads((report.folder / "report.json").read_text())["coverage"]["judged"]["Relu"]
    assert {kind: int(count) for kind, count in zip(kinds, counts, strict=True) if count} == judged


def test_someone_elses_page_is_left_alone(verified, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    write_page(tmp_path, verified)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("shape", "place", "off"),
    [
        ((1, 65537, 1), np.s_[0, [0, 65536]], ["0; 65,536"]),
        ((1, 192, 9, 9), np.s_[:, 4:], ["4–191", "all", "all"]),
        ((3000, 700), np.s_[2999, 3::4], ["2,999", "3–699 in steps of 4"]),
        ((), (), []),
    ],
)
def test_a_picture_names_the_places_and_loses_no_lone_element(shape, place, off):
    values, bad = np.zeros(shape), np.zeros(shape, bool)
    bad[place] = True
    drawn = picture(Mismatch("y", "float32", values, values, values, bad, 99))
    assert [axis.off for axis in drawn.axes] == off
    assert drawn.grid.paths.keys() & {"all", "some"}
    assert drawn.grid.rows * drawn.grid.columns <= 128 * 64
