"""The pages never mislead: with slow and failed replies, on a phone, in 3d, and with values of one's own."""

import io
import itertools
import socket
import threading

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI

from harness.server import running_server
from opserve.http.app import create_app
from opserve.settings import Settings
from tests.proxy import behind_nginx
from tests.service.explorer.pages import (
    as_png,
    choose,
    drop,
    grid,
    is_in_view,
    last_picture,
    marked,
    run_copied,
    settle,
    values,
)

pytestmark = pytest.mark.browser


def cell(page, name, place):
    return grid(page, name).locator(f"[data-cell='{place}']")


def assert_nothing_is_current(page, heading):
    assert (page.text_content("#route"), page.text_content("#facts")) == (heading, "")
    page.get_by_label("Python").check()
    assert page.is_disabled("#copy")


@pytest.mark.parametrize("failure", ["refused", "a proxy's error", "no reply"])
def test_a_failure_leaves_no_old_result(page, failure):
    if failure == "a proxy's error":
        page.route("**/maxpool2d", lambda route: route.fulfill(status=502, body="<html>"))
    elif failure == "no reply":
        page.route("**/maxpool2d", lambda route: route.abort())
    choose(page, padding="2" if failure == "refused" else "0")
    assert_nothing_is_current(page, "No result")
    assert page.locator("#grids td, canvas, #code:not(:empty), #readout:not(:empty)").count() == 0
    assert page.text_content("#request-error") and page.text_content("#picture-error")


def test_an_old_result_is_out_of_reach_while_a_reply_is_held(page):
    held, readout = [], page.text_content("#readout")
    page.route("**/maxpool2d", lambda route: held.append(route))
    page.fill("#stride", "1")
    assert_nothing_is_current(page, "Waiting…")
    cell(page, "output", "0,0").hover(force=True)
    assert page.text_content("#readout") == readout
    while len(held) < 2:
        page.wait_for_timeout(10)
    for route in held:
        route.continue_()
    assert len(values(settle(page), "output")) == 36


def open_trial(page):
    page.get_by_text("POST /maxpool1d", exact=True).click()
    return [page.locator(f"details[open] {part}") for part in ("textarea", "button", "pre")]


def test_the_reference_shows_the_latest_reply_as_it_was_sent(visit, server_url):
    page, held = visit(server_url, "/docs"), []
    body, send, reply = open_trial(page)
    page.route("**/maxpool1d", lambda route: held.append(route), times=1)
    with page.expect_request("**/maxpool1d"):
        send.click()
    assert reply.text_content() == "Waiting…"
    for dtype, number in (("int64", "9007199254740993"), ("float32", "-0.0")):
        body.fill(f'{{"input": {{"dtype": "{dtype}", "shape": [1], "data": [{number}]}}, "kernel_size": 1}}')
        assert reply.text_content() == ""
        send.click()
        reply.get_by_text(f"[{number}]").wait_for()
    held[0].fulfill(body="late")
    page.wait_for_timeout(100)
    assert "-0.0" in reply.text_content()


def test_on_a_phone_a_tap_shows_the_window_and_a_swipe_only_scrolls(visit, server_url):
    page = settle(visit(server_url, viewport={"width": 390, "height": 700}, has_touch=True, is_mobile=True))
    choose(page, size="10")
    cell(page, "output", "0,4").tap()
    assert is_in_view(grid(page, "input").locator(".winner"))
    readout, scroller = page.text_content("#readout"), grid(page, "input").locator(".slices")
    assert readout.startswith("output[0, 4]") and scroller.evaluate("node => node.scrollLeft") > 0
    box, touch = cell(page, "input", "1,4").bounding_box(), page.context.new_cdp_session(page)
    for kind, moved in [("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 8))]:
        point = {"x": box["x"] + 10 + moved, "y": box["y"] + 10}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("node => node.scrollLeft === 0", arg=scroller.element_handle())
    assert page.text_content("#readout") == readout


def test_typed_values_stay_and_read_as_typed(page):
    typed = ["99.96", "99.99", "99.95", "1", "0.000123", "16777216", "-1234.567", *map(str, range(9))]
    choose(page, input=" ".join(typed))
    assert "16 values" in page.text_content("#input-error")
    choose(page, size="4", padding="0", kernel_size="1", stride="1")
    page.get_by_role("link", name="API reference").click()
    page.get_by_role("link", name="Explorer").click()
    for _ in range(2):
        assert grid(settle(page), "input").locator("td").all_text_contents() == typed
        assert grid(page, "output").locator("td").all_text_contents() == typed
        page.get_by_role("link", name="API reference").click()
        page.go_back()
    page.get_by_role("button", name="Shuffle").click()
    choose(page, size="5")
    assert len(values(page, "input")) == 25


def test_sharpening_keeps_dark_lines_dark(page):
    drawing = np.full((9, 9), 255, np.uint8)
    drawing[4] = 0
    drop(page, "drawing.png", as_png(drawing))
    page.get_by_text("drawing.png 9").wait_for()
    choose(page, "Convolve", stride="1")
    page.select_option("[name=filter]", "sharpen")
    np.testing.assert_equal(last_picture(settle(page))[0], drawing)


def test_the_key_lasts_between_the_pages(visit):
    with running_server("--api-key", "sesame", "--cpu-backend", "numpy") as server:
        page = settle(visit(server.url))
        assert "Authorization" not in page.inner_text("body")
        choose(page, key="sesame")
        page.get_by_role("link", name="API reference").click()
        _, send, reply = open_trial(page)
        send.click()
        reply.get_by_text("200").wait_for()
        page.fill("#key", "s\u0113same")
        page.reload()
        _, send, reply = open_trial(page)
        send.click()
        reply.get_by_text("ASCII").wait_for()


def test_the_key_lasts_when_the_browser_goes_back_to_a_page_that_it_kept(launch, server_url):
    with launch(ignore_default_args=["--disable-back-forward-cache"]) as browser:
        (page := browser.new_page()).goto(server_url)
        settle(page).evaluate("""() => {
            const tell = (event) => console.log(`kept ${event.persisted}, key ${document.getElementById("key").value}`);
            addEventListener("pageshow", (event) => setTimeout(tell, 0, event));
        }""")
        page.get_by_role("link", name="API reference").click()
        page.get_by_text("GET /devices").wait_for()
        page.fill("#key", "sesame")
        # Playwright loses track of a page that comes back this way, so the page itself reports.
        tools, told = page.context.new_cdp_session(page), []
        tools.on("Runtime.consoleAPICalled", lambda note: told.append(note["args"][0]["value"]))
        tools.send("Runtime.enable")
        page.evaluate("history.back()")
        for _ in range(300):
            if not told:
                page.wait_for_timeout(100)
        assert told[:1] == ["kept true, key sesame"]


def test_a_picture_lasts_between_the_pages_and_its_long_name_fits_a_phone(visit, server_url):
    page, name = settle(visit(server_url, viewport={"width": 360, "height": 700})), "a" * 200 + ".png"
    photo = np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": as_png(photo)})
    page.get_by_text(f"{name} 1024").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    pooled = last_picture(page)
    page.get_by_role("link", name="API reference").click()
    page.get_by_role("link", name="Explorer").click()
    np.testing.assert_equal(last_picture(settle(page)), pooled)


@pytest.mark.parametrize(("shape", "stride"), [((300, 330), "2"), ((700, 1000), "3"), ((900, 200), "2")])
def test_an_even_picture_looks_even_when_unpooled(page, shape, stride):
    from PIL import Image

    choose(page, "Unpool", kernel_size=stride, stride=stride, padding="0")
    drop(page, "white.png", as_png(np.full(shape, 255, np.uint8)))
    page.get_by_text(f"white.png {shape[0]}").wait_for()
    seen = np.asarray(Image.open(io.BytesIO(page.locator("canvas").last.screenshot())).convert("L"))
    row, column = np.array(seen.shape) // 2
    assert np.ptp(seen[row - 30 : row + 30, column - 30 : column + 30]) <= 6


def test_pointing_at_an_unpooled_volume_explains_that_cell(page):
    choose(page, "Unpool", "3d", size="5,3,3")
    shown = grid(page, "unpooled").locator("td:visible").element_handles()
    assert len(shown) == 27
    for node in shown:
        node.hover()
        place = node.get_attribute("data-cell").replace(",", ", ")
        assert f"unpooled[{place}]" in page.text_content("#readout")
        assert ("goes back" in page.text_content("#readout")) == (node.text_content() != "0")


def test_numbers_are_read_as_people_write_them_and_rounding_is_explained(page):
    choose(page, "1d", size="5", kernel_size="1", stride="1", padding="0", input="+inf \u22122.5 \u2212\u221e 0.1 +3")
    assert values(page, "output") == [np.inf, -2.5, -np.inf, 0.1, 3]
    assert page.text_content("#rounding-hint") == ""
    choose(page, input="1 2 16777217 4 5")
    assert "holds 16777217 as 16777216" in page.inner_text("#rounding-hint")


def test_an_averages_refusal_does_not_speak_of_dilation(page):
    choose(page, "Average", kernel_size="20")
    assert "kernel_size 20 spans 20 cells" in page.text_content("#kernel_size-error")


def test_a_drawn_footprint_that_is_too_large_says_what_to_do(page):
    page.get_by_text("Which cells count").click()
    page.select_option("#footprint", "drawn")
    choose(page, kernel_size="29", padding="14")
    assert "at most 729 cells, and the window has 841; choose box or disc" in page.text_content("#footprint-error")


@pytest.mark.parametrize("width", [360, 1280])
def test_the_operators_take_four_rows(visit, server_url, width):
    page = settle(visit(server_url, viewport={"width": width, "height": 700}))
    assert len({label.bounding_box()["y"] for label in page.locator(".operators label").all()}) == 4


@pytest.mark.parametrize("family", ["Max pool", "Convolve"])
def test_a_3d_window_and_its_output_fit_on_one_screen(visit, server_url, family):
    page = settle(visit(server_url, viewport={"width": 1280, "height": 800}))
    choose(page, family, "3d")
    for depth in "021":
        page.fill("#depth", depth)
        marks = page.locator("#grids .tap, #grids .winner").all()
        assert page.text_content("#readout").startswith(f"output[{depth},")
        assert len(marks) > 27 and all(map(is_in_view, marks))


@pytest.mark.parametrize("window", [{"dilation": "2", "stride": "1"}, {"kernel_size": "2", "stride": "3"}, {}])
def test_pointing_finds_a_window_that_holds_the_cell(page, window):
    choose(page, "Unpool", "1d", size="9", **window)
    for name, place in itertools.product(("input", "unpooled"), map(str, range(9))):
        cell(page, name, place).hover()
        is_in_a_gap = window.get("stride") == "3" and int(place) % 3 == 1
        assert (place in marked(page, "input", "tap")) != is_in_a_gap
        assert ("in no window" in page.text_content("#readout")) == is_in_a_gap
        if name == "unpooled" and cell(page, name, place).text_content() != "0":
            assert marked(page, name, "winner") == [place]


def test_the_picture_does_not_depend_on_the_grid(page, ops):
    photo = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    drop(page, "photo.png", as_png(photo))
    page.get_by_text("photo.png 60").wait_for()
    sizes = []
    settle(page).on("request", lambda request: sizes.append(len(request.post_data or "")))
    choose(page, size="2", input="1 2 3 4")
    assert sizes and max(sizes) < 1000
    choose(page, kernel_size="9")
    assert "empty" in page.text_content("#kernel_size-error")
    np.testing.assert_equal(last_picture(page), ops.max_pool2d(photo.transpose(2, 0, 1), 9, 2, 1))


def test_unpoolings_code_has_both_steps(page):
    choose(page, "Unpool")
    for language, calls in (("curl", ["/maxpool2d", "/maxunpool2d"]), ("Python", ["max_pool2d", "max_unpool2d"])):
        code, numbers = run_copied(page, language)
        assert all(call in code for call in calls) and numbers == values(page, "unpooled")


def test_the_outputs_that_ceil_mode_adds_are_marked_and_explained(page):
    choose(page, "1d")
    assert marked(page, "output", "overhang") == [] and page.is_hidden("#ceil-hint")
    choose(page, "ceil_mode")
    assert marked(page, "output", "overhang") == ["3"] and page.is_visible("#ceil-hint")
    cell(page, "output", "3").hover()
    assert "Only ceil_mode" in page.text_content("#readout") and page.is_hidden("#idle-ceil-hint")
    choose(page, size="7")
    assert page.is_visible("#idle-ceil-hint") and page.is_hidden("#ceil-hint")


def test_both_pages_behind_a_proxy(visit, server_url, tmp_path):
    with behind_nginx(server_url, tmp_path) as url:
        page = settle(visit(url, "/"))
        assert run_copied(page, "curl")[1] == values(page, "output")
        _, send, reply = open_trial(visit(url, "/docs/"))
        send.click()
        reply.get_by_text("200").wait_for()


def test_both_pages_of_an_app_that_is_mounted_in_another(visit):
    outer = FastAPI()
    outer.mount("/tools/ops", create_app(Settings(cpu_backend="numpy")))
    server = uvicorn.Server(uvicorn.Config(outer, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/tools"
            page = settle(visit(url, "/ops"))
            assert run_copied(page, "curl")[1] == run_copied(page, "Python")[1] == values(page, "output")
            page.get_by_role("link", name="API reference").click()
            _, send, reply = open_trial(page)
            send.click()
            reply.get_by_text("200").wait_for()
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize("width", [360, 1280])
def test_the_reason_is_beside_no_result(visit, server_url, width):
    page = settle(visit(server_url, viewport={"width": width, "height": 700}))
    choose(page, input=page.input_value("#input").replace("9", "8", 1))
    choose(page, "1d")
    page.locator("#route").evaluate("node => node.scrollIntoView({block: 'center'})")
    assert page.text_content("#route") == "No result"
    assert page.text_content("#request-error").startswith("Input values: there are 36 values")
    assert is_in_view(page.locator("#request-error"))


def test_choosing_a_picture_makes_the_footprint_2d(page):
    page.get_by_text("Which cells count").click()
    page.select_option("#footprint", "disc")
    choose(page, "3d")
    assert page.locator("#footprint-cells button").count() == 27
    drop(page, "photo.png", as_png(np.zeros((9, 9), np.uint8)))
    page.get_by_text("photo.png 9").wait_for()
    for _ in range(2):
        assert settle(page).text_content("#route") == "POST /maxpool2d"
        assert page.locator("#footprint-cells button").count() == 9
        page.reload()


def test_shapes_that_may_be_colour_pictures_are_not_refused(page, ops):
    choose(page, "Mode", size="20,3")
    assert run_copied(page, "Python")[1] == values(page, "output") != []
    narrow = np.random.default_rng(0).integers(0, 256, (40, 4, 3), np.uint8)
    drop(page, "narrow.png", as_png(narrow))
    page.get_by_text("narrow.png 40").wait_for()
    np.testing.assert_equal(last_picture(page), ops.mode_pool2d(narrow, 3, 2, 1, data_format="HWC").transpose(2, 0, 1))


def test_a_page_on_an_allowed_origin_reads_results_and_refusals(browser, server_url):
    post = """async ([url, kernel_size]) => {
        const body = JSON.stringify({input: {dtype: "uint8", shape: [2], data: [1, 2]}, kernel_size});
        const reply = await fetch(url, {method: "POST", headers: {"Content-Type": "application/json"}, body});
        return [reply.status, reply.headers.has("X-Request-Id")];
    }"""
    with (
        running_server("--cors-origin", server_url, "--cpu-backend", "numpy") as other,
        browser.new_context() as context,
    ):
        (page := context.new_page()).goto(f"{server_url}/health")
        replies = [page.evaluate(post, [f"{other.url}/maxpool1d", kernel]) for kernel in (2, 0)]
    assert replies == [[200, True], [422, True]]
