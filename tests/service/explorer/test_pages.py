import io

import httpx
import numpy as np
import pytest

from harness.server import running_server
from opserve_core.operators import OPERATORS
from tests.service.explorer.pages import (
    choose,
    drop,
    grid,
    last_picture,
    marked,
    readout_of,
    run_copied,
    settle,
    values,
)

pytestmark = pytest.mark.browser

MARKUP = "<img src=a onerror=alert(1)>"
FAMILIES = {
    "maxpool": "Max pool",
    "minpool": "Min pool",
    "avgpool": "Average",
    "medianpool": "Median",
    "quantilepool": "Quantile",
    "modepool": "Mode",
    "stdpool": "Deviation",
    "gaussian": "Gaussian",
    "adaptive_maxpool": "Adaptive max",
    "adaptive_avgpool": "Adaptive average",
    "maxunpool": "Unpool",
    "depthwise_conv": "Convolve",
}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_grids_and_the_copied_code_give_the_services_answer(page, ops, family, rank):
    choose(page, FAMILIES[family], f"{rank}d", size="5")
    assert page.text_content("#route") == f"POST /{family}{rank}d"
    cells = grid(page, "input").locator("td:not(.padding)").all_text_contents()
    x = np.float32(cells).reshape(1, 1, *[5] * rank)
    function, window = OPERATORS[f"{family}{rank}d"].function_name, [4] if "adaptive" in family else [3, 2, 1]
    if family == "depthwise_conv":
        weight = np.float32(values(page, "weight")).reshape(1, 1, *[3] * rank)
        want = getattr(ops, f"depthwise_conv{rank}d")(x, weight, stride=2, padding=1)
    elif family == "gaussian":
        want = getattr(ops, function)(x, 0.6)
    elif family == "quantilepool":
        want = getattr(ops, function)(x, *window, q=0.25)
    elif family.endswith(("avgpool", "medianpool", "modepool", "stdpool")):
        want = getattr(ops, function)(x.astype(np.int32) if family == "modepool" else x, *window)
    else:
        want, indices = getattr(ops, function.replace("unpool", "pool"))(x, *window, return_indices=True)
        assert values(page, "indices") == indices.ravel().tolist()
        if family == "maxunpool":
            want = getattr(ops, f"max_unpool{rank}d")(want, indices, 3, 2, 1)
    shown = values(page, "unpooled" if family == "maxunpool" else "output")
    assert np.float32(shown).tolist() == want.ravel().tolist()
    for language in ("curl", "Python"):
        assert np.float32(run_copied(page, language)[1]).tolist() == want.ravel().tolist()


def test_the_window_follows_the_pointer(page):
    choose(page, size="3x4", kernel_size="2", stride="1,2", padding="1:0,0:1", dilation="2,1")
    choose(page, input="1 2 3 4\n5 6 70 8\n9 10 11 12")
    grid(page, "output").locator("[data-cell='0,1']").hover()
    assert marked(page, "input", "tap") == ["-1,2", "-1,3", "1,2", "1,3"]
    assert marked(page, "input", "winner") == ["1,2"]
    assert len(marked(page, "input", "padding")) == 4 * 5 - 12
    assert page.text_content("#readout") == "output[0, 1] = 70, from input[1, 2], whose index is 6"
    grid(page, "input").locator("[data-cell='2,0']").hover()
    assert page.text_content("#readout") == "output[1, 0] = 10, from input[2, 1], whose index is 9"


def test_the_readout_works_out_averages_and_copied_padding(page):
    choose(page, "Average", "1d", size="4", input="2 4 6 8")
    grid(page, "output").locator("[data-cell='0']").hover()
    assert page.text_content("#readout") == "output[0] = 2 = (2 + 4) / 3"
    page.get_by_label("count_include_pad").uncheck()
    assert settle(page).text_content("#readout") == "output[0] = 3 = (2 + 4) / 2"
    assert run_copied(page, "Python")[1] == [3, 6]
    choose(page, "Adaptive average", output_size="3")
    grid(page, "output").locator("[data-cell='1']").hover()
    assert marked(page, "input", "tap") == ["1", "2"]
    assert not page.locator("#kernel_size").is_visible()
    choose(page, "Convolve")
    page.select_option("[name=padding_mode]", "circular")
    assert values(settle(page), "input") == [8, 2, 4, 6, 8, 2]


def test_a_footprint_is_drawn_and_its_cells_can_be_switched(page):
    assert not page.locator("#footprint").is_visible()
    page.get_by_text("Which cells count").click()
    page.select_option("#footprint", "disc")
    choose(page, "Median", size="3", padding="0", input="9 1 9\n2 3 4\n9 5 9")
    assert readout_of(page, "0,0") == "output[0, 0] = 3, the middle of 1, 2, 3, 4, 5"
    page.get_by_label("footprint[0, 1]").click()
    assert readout_of(settle(page), "0,0") == "output[0, 0] = 3, the lower middle of 2, 3, 4, 5"
    assert marked(settle(page.reload() and page), "input", "tap") == ["1,0", "1,1", "1,2", "2,1"]
    assert page.locator("[aria-pressed=true]:visible").count() == 4
    grid(page, "input").locator("[data-cell='0,0']").hover()
    assert page.text_content("#readout") == "input[0, 0] is in no window"
    assert run_copied(page, "curl")[1] == run_copied(page, "Python")[1] == [3]
    page.select_option("#footprint", "disc")
    choose(page, kernel_size="2")
    assert "needs a middle cell" in page.text_content("#footprint-error")


def test_the_readout_tells_which_cells_count(page):
    page.get_by_text("Which cells count").click()
    choose(page, "Average", "1d", size="4", stride="1", input="-1 nan -3 -3", nodata="nan")
    assert marked(page, "input", "missing") == ["1"]
    assert readout_of(page, "0") == "output[0] = -1 = (-1) / 1"
    choose(page, "count_include_pad")
    assert readout_of(page, "0") == "output[0] = -0.5 = (-1) / 2"
    choose(page, min_count="2")
    assert readout_of(page, "0") == "output[0] = NaN, which is nodata: its window has 1 counted cell, and needs 2"
    np.testing.assert_equal(run_copied(page, "Python")[1], [np.nan, -2, -3, -2])
    choose(page, input="-1 -1 -3 -3", nodata="-2")
    assert readout_of(page, "3").startswith("output[3] = -1.9999999 = (-3 + -3) / 3, moved")
    page.select_option("#pool_padding_mode", "zeros")
    choose(page, "Max pool")
    assert readout_of(page, "0") == "output[0] = 0, from the padding, whose index is -1"
    assert marked(page, "input", "winner") == []
    choose(page, "Mode")
    assert readout_of(page, "1") == "output[1] = -1, which fills 2 of 3 counted cells"
    choose(page, input="1 2 3 4", padding="9")
    for mode, in_numpy in (("symmetric", "symmetric"), ("reflect", "reflect"), ("circular", "wrap")):
        page.select_option("#pool_padding_mode", mode)
        assert values(settle(page), "input") == np.pad([1, 2, 3, 4], 9, in_numpy).tolist()


def test_same_padding_ceil_mode_and_special_values(page):
    choose(page, "1d", size="5", kernel_size="2", padding="same", input="1 nan -inf -inf 5")
    assert marked(page, "input", "padding") == ["5"]
    choose(page, "ceil_mode", padding="0")
    assert marked(page, "input", "overhang") == ["5"]
    for got in (values(page, "output"), run_copied(page, "curl")[1], run_copied(page, "Python")[1]):
        np.testing.assert_equal(got, [np.nan, -np.inf, 5])


def test_it_works_from_the_keyboard_alone(page):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        settle(page)

    tab_to("[name=rank]")
    press("ArrowRight")
    tab_to("[aria-label='stride slider']")
    press("ArrowLeft")
    assert (
        grid(page, "output").locator("figcaption").text_content()
        == "output 6 \N{MULTIPLICATION SIGN} 6 \N{MULTIPLICATION SIGN} 6"
    )
    tab_to("[role=grid] td")
    press("End", "ArrowRight", "ArrowLeft", "ArrowUp", "ArrowUp", "PageDown")
    assert page.text_content("#readout").startswith("output[2, 0, 4] = ")
    assert page.evaluate("document.activeElement.dataset.cell") == "2,0,4"
    tab_to("#file")
    tab_to("#copy")
    press("Enter")
    page.get_by_text("Copied.").wait_for()


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [
        ("padding", "2", "more than half of kernel_size 3"),
        ("kernel_size", "20", "the output would be empty"),
        ("stride", "1,2,3", "3 entries"),
        ("dilation", "<b>bold</b>", "<b>bold</b>"),
        ("input", "1 2 3", "needs 36"),
        ("size", "9999", "at most"),
    ],
)
def test_a_refusal_shows_as_text_beside_its_field(page, field, text, cause):
    box = page.locator(f"#{field}")
    good, note = box.input_value(), page.locator(f"#{box.get_attribute('aria-describedby')}")
    choose(page, **{field: text})
    assert cause in note.text_content()
    assert 0 <= note.bounding_box()["y"] - box.bounding_box()["y"] - box.bounding_box()["height"] < 20
    assert box.get_attribute("aria-invalid") == "true"
    assert page.locator("#grids td").count() == 0
    choose(page, **{field: good})
    assert page.locator("[inert], [aria-invalid], .error:not(:empty)").count() == 0


def test_a_slow_reply_is_not_drawn_over_a_newer_one(page):
    held = []
    page.route("**/maxpool2d", lambda route: held.append(route), times=1)
    with page.expect_request("**/maxpool2d"):
        page.fill("#stride", "1")
    with page.expect_event("requestfailed"):
        choose(page, stride="3")
    assert len(values(page, "output")) == 4


def test_a_dropped_picture_is_pooled_unpooled_and_filtered(page, ops):
    from PIL import Image

    x, png = np.random.default_rng(0).integers(0, 256, (3, 37, 50), np.uint8), io.BytesIO()
    Image.fromarray(x.transpose(1, 2, 0)).save(png, "png")
    choose(page, "1d")
    drop(page, MARKUP, png.getvalue())
    page.get_by_text(f"{MARKUP} 37").wait_for()
    pooled, indices = ops.max_pool2d(x, 3, 2, 1, return_indices=True)
    np.testing.assert_equal(last_picture(page), pooled)
    choose(page, "Unpool")
    np.testing.assert_equal(last_picture(page), ops.max_unpool2d(pooled, indices, output_size=(37, 50)))
    choose(page, "Convolve")
    weight = np.tile(np.float32(values(page, "weight")).reshape(3, 3), (3, 1, 1, 1))
    filtered = ops.depthwise_conv2d(x.astype(np.float32), weight, stride=2, padding=1)
    np.testing.assert_equal(last_picture(page), np.abs(filtered).clip(0, 255))

    page.set_input_files("#file", {"name": "notes.png", "mimeType": "image/png", "buffer": b"text"})
    page.get_by_text("notes.png is not a picture").wait_for()


def test_both_pages_with_an_api_key(visit):
    with running_server("--api-key", "sesame", "--cpu-backend", "numpy") as server:
        page = settle(visit(server.url))
        assert "type it into this box" in page.text_content("#key-error")
        for key, cause in (("wrong", "wrong"), ("s\u0113same", "ASCII"), (" sesame ", "")):
            choose(page, key=key)
            assert cause in page.text_content("#key-error")
        assert page.text_content("#key-error") == ""
        for language in ("curl", "Python"):
            code, numbers = run_copied(page, language, {"OPSERVE_API_KEY": "sesame"})
            assert "sesame" not in code
            assert numbers == values(page, "output")

        page = visit(server.url, "/docs")
        page.get_by_text("GET /devices").click()
        for key, status in (("", "401"), ("sesame", "200")):
            page.fill("#key", key)
            page.get_by_role("button", name="Send").click()
            page.locator("details[open] pre", has_text=status).wait_for()


def test_a_stopped_service_is_reported(visit):
    with running_server("--cpu-backend", "numpy") as server:
        page = settle(visit(server.url))
    choose(page, stride="1")
    assert "no reply" in page.text_content("#request-error")


def test_the_reference_has_every_route_and_each_example_runs(visit, server_url):
    page = visit(server_url, "/docs")
    page.get_by_text("POST /maxpool2d", exact=True).click()
    assert "ceil_mode" in page.locator("details[open] dt").all_text_contents()
    paths = httpx.get(f"{server_url}/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, operations in paths.items() for method in operations}
    assert routes <= set(page.locator("summary code").all_text_contents())
    page.locator("details button").evaluate_all("buttons => buttons.forEach(button => button.click())")
    page.locator("details pre", has_text="Waiting…").first.wait_for(state="detached")
    assert [reply[:3] for reply in page.locator("details pre").all_text_contents()] == ["200"] * len(routes)


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_phone_needs_no_sideways_scrolling(visit, server_url, path):
    page = visit(server_url, path, viewport={"width": 360, "height": 700})
    if path == "/":
        choose(page, size="12")
    else:
        page.get_by_text("POST /pipeline").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
