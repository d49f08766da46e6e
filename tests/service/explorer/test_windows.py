"""These tests check what the explorer marks in a window, and what it says about the result."""

import pytest

from tests.service.explorer.pages import choose, grid, marked, readout_of, run_copied, values

pytestmark = pytest.mark.browser

TIMES = "\N{MULTIPLICATION SIGN}"


def look_of(page, cell):
    node = grid(page, "input").locator(f"[data-cell='{cell}']")
    return node.evaluate("node => ['backgroundColor', 'borderStyle'].map(name => getComputedStyle(node)[name]).join()")


def test_a_median_a_quantile_and_a_mode_mark_the_cells_that_they_pick(page):
    choose(page, "Median", "1d", size="5", kernel_size="5", padding="0", input="7 2 7 1 9")
    assert marked(page, "input", "winner") == ["0"]
    choose(page, "Quantile", q="0,75")
    assert marked(page, "input", "winner") == ["2"]
    assert readout_of(page, "0") == f"output[0] = 7, at rank floor(0.75 {TIMES} 4) = 3 of 1, 2, 7, 7, 9"
    choose(page, "Mode")
    assert marked(page, "input", "winner") == ["0", "2"]
    choose(page, "Median", input="0.1 nan 0.3 1 9")
    assert marked(page, "input", "winner") == ["1"]
    choose(page, input="0.1 0.2 0.3 1 9")
    assert marked(page, "input", "winner") == ["2"]
    choose(page, "Quantile", q="2")
    assert "q" in page.text_content("#q-error")


def test_cells_that_do_not_count_look_different(page):
    page.get_by_text("Which cells count").click()
    page.select_option("#footprint", "disc")
    choose(page, "Median", stride="1", input="1 -9 3\n4 5 6\n7 8 9", nodata="-9")
    assert readout_of(page, "0,0") == "output[0, 0] = 1, the lower middle of 1, 4"
    assert marked(page, "input", "ignored") == ["-1,-1", "-1,0", "-1,1", "0,-1", "0,1", "1,-1", "1,1"]
    picked, counted, hole, outside = (look_of(page, cell) for cell in ("0,0", "1,0", "0,1", "2,2"))
    assert len({picked, counted, hole, outside}) == 4
    assert look_of(page, "1,1") == look_of(page, "-1,0") == hole
    page.select_option("#holes", "keep")
    choose(page)
    assert readout_of(page, "0,1") == "output[0, 1] = -9, which is nodata: input[0, 1] is, and holes are kept"
    assert marked(page, "input", "winner") == []


def test_a_mean_is_shown_with_all_its_digits(page):
    choose(page, "Average", "1d", size="4", kernel_size="2", padding="0", input="1234567 1234568 1 1.000001")
    assert grid(page, "output").locator("td").all_text_contents() == ["1234567.5", "1.0000005"]
    assert readout_of(page, "0") == "output[0] = 1234567.5 = (1234567 + 1234568) / 2"


def test_count_include_pad_follows_the_services_default_until_it_is_pressed(page):
    choose(page, "Average", "1d", size="3", stride="1", input="6 6 6")
    assert (values(page, "output"), page.is_checked("[name=count_include_pad]")) == ([4, 6, 4], True)
    choose(page, padding="same")
    assert (values(page, "output"), page.is_checked("[name=count_include_pad]")) == ([6, 6, 6], False)
    assert (readout_of(page, "0"), marked(page, "input", "ignored")) == ("output[0] = 6 = (6 + 6) / 2", ["-1"])
    choose(page, "count_include_pad")
    assert (readout_of(page, "0"), marked(page, "input", "ignored")) == ("output[0] = 4 = (6 + 6) / 3", [])
    assert run_copied(page, "Python")[1] == [4, 6, 4]


def test_holes_in_a_convolution_and_an_adaptive_average(page):
    page.get_by_text("Which cells count").click()
    choose(page, "Convolve", "1d", size="4", stride="1", input="1 -9 3 5", nodata="-9")
    assert page.is_hidden("#footprint")
    assert readout_of(page, "0") == "output[0] = -9, which is nodata: its window has a hole"
    assert readout_of(page, "3") == f"output[3] = 7 = 3 {TIMES} -1 + 5 {TIMES} 2 + 0 {TIMES} -1"
    choose(page, "Adaptive average", output_size="1")
    assert readout_of(page, "0") == "output[0] = 3 = (1 + 3 + 5) / 3"


def test_a_standard_deviation_takes_ddof(page):
    choose(page, "Deviation", "1d", size="3", padding="0", input="1 3 5", ddof="1")
    assert readout_of(page, "0") == "output[0] = 2, the standard deviation of 1, 3, 5, dividing by 2"
    choose(page, ddof="3")
    assert readout_of(page, "0") == "output[0] = NaN, as its window has 3 counted cells and ddof is 3"


def test_a_gaussians_window_follows_from_sigma(page):
    choose(page, "Gaussian", "1d", size="3", input="1 2 3", sigma="1", truncate="2")
    assert page.is_hidden("#kernel_size")
    assert values(page, "input") == [2, 1, 1, 2, 3, 3, 2]
    assert "a mean of 5 cells" in readout_of(page, "0")
    assert marked(page, "input", "tap") == ["-2", "-1", "0", "1", "2"]
    choose(page, input="1 2 3\n4 5 6", sigma="0,1")
    readout_of(page, "1,1")
    assert marked(page, "input", "tap") == [f"1,{column}" for column in range(-1, 4)]


def test_the_buttons_are_the_services_operators(visit, server_url):
    def without_modes(route):
        listed = route.fetch().json()["operators"]
        route.fulfill(json={"operators": [entry for entry in listed if "mode" not in entry["name"]]})

    page = visit(server_url, "/docs")
    page.route("**/operators", without_modes)
    page.get_by_role("link", name="Explorer").click()
    choose(page, "Median")
    assert page.get_by_label("Mode", exact=True).count() == 0
