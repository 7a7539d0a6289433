import os
import shutil
from itertools import combinations

import pytest
from playwright.sync_api import expect, sync_playwright

import hybrid
from hybrid.inspection import analyze
from tests import models
from tests.inspection.graphs import countdown, cut_in_three, hostile, weights


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def show(browser):
    """Opens some HTML. The test fails if the page logs an error or asks for anything."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: faults.append(request.url))

    def open_page(html):
        page.set_content(html)
        return page

    yield open_page
    page.close()
    assert not faults


def find(page, text):
    page.locator(".search input").fill(text)
    page.locator(".search input").press("Enter")


def test_folding_searching_selecting_and_zooming(show):
    page = show(analyze(models.minilm()).page().html)
    titles = page.locator(".title")
    layer = page.locator(".face", has_text="layer.1").locator(".toggle")
    expect(titles.get_by_text("attention", exact=True)).to_have_count(0)
    layer.click()
    expect(titles.get_by_text("attention", exact=True)).to_have_count(1)
    layer.click()
    expect(titles.get_by_text("attention", exact=True)).to_have_count(0)

    find(page, "layer.4/attention/self/softmax")
    expect(page.locator(".selected .title")).to_have_text("Softmax")
    expect(page.locator(".selected")).to_be_in_viewport()
    expect(page.locator("aside")).to_contain_text("/encoder/layer.4/attention/self/Softmax")
    page.locator(".face", has_text="MatMul_1").click()
    expect(page.locator("aside")).to_contain_text("float32[batch_size, 12, sequence_length, 32]")

    for parent in page.locator(".box.open").all():
        frames = parent.locator("> .box > .face > .frame").evaluate_all(
            "frames => frames.map(frame => frame.getBoundingClientRect().toJSON())"
        )
        for a, b in combinations(frames, 2):
            assert (
                a["right"] < b["left"]
                or b["right"] < a["left"]
                or a["bottom"] < b["top"]
                or b["bottom"] < a["top"]
            )

    width = page.locator(".selected").bounding_box()["width"]
    page.get_by_title("Zoom out").click()
    assert page.locator(".selected").bounding_box()["width"] == pytest.approx(width / 1.3, rel=0.02)
    find(page, "layer.4/attention/self/Shape")
    expect(page.locator("aside")).to_contain_text("dissolved into size formulas")


def test_a_notebook_shows_partitions_with_their_reasons(show):
    page = show(hybrid.load(cut_in_three())._repr_html_()).frame_locator("iframe")
    expect(page.locator(".partition.native")).to_have_count(2)
    expect(page.locator(".partition.host > .face")).to_contain_text("no native form")
    expect(page.locator(".partition.host .node .title").first).to_have_text("Det")
    expect(page.locator(".edge text", has_text="[n, 8, 8]").first).to_be_visible()


def test_control_flow_nests_with_its_own_partitions(show):
    page = show(analyze(hybrid.load(countdown(), executor="host")).page().html)
    find(page, "scale")
    trail = page.locator(".trail button").all_inner_texts()
    assert [step.split(" ·")[0] for step in trail] == [
        *("control", "Loop", "body"),
        *("control", "If", "then_branch", "host"),
    ]


def test_timelines_and_tables_lead_to_nodes(show):
    page = show(hybrid.load(cut_in_three()).profile({"x": weights(400, 8, 8)}, runs=1).page().html)
    page.locator(".bar[title*=contraction][title*=mix]").dispatch_event("click")
    expect(page.locator(".selected .note")).to_have_text("mix")
    page.get_by_role("button", name="Nodes").click()
    page.locator("th:visible", has_text="FLOPs").click()
    page.locator("tbody:visible tr").first.click()
    expect(page.locator(".selected .note")).to_have_text("mix")


def test_names_stay_text(show):
    model = hostile()
    profile = hybrid.load(model).profile({model.graph.input[0].name: [1.0]}, runs=1)
    page = show(profile._repr_html_())
    frame = page.frame_locator("iframe")
    for tab in "Nodes", "Graph":
        frame.get_by_role("button", name=tab).click()
    find(frame, "onerror")
    for place in "h1", "aside", "#canvas", "tbody":
        expect(frame.locator(place).first).to_contain_text("<img src=x")
    assert frame.locator("img").count() == page.locator("img").count() == 0
    assert [each.evaluate("window.ran") for each in page.frames] == [None, None]
