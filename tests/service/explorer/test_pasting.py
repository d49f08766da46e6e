"""These tests paste what spreadsheets put on the clipboard, and type what people type."""

import numpy as np
import pytest

from tests.service.explorer.pages import choose, grid, paste, settle, values

pytestmark = pytest.mark.browser

TABLE = "<table><tr><td>1</td></tr></table>"


def block(rows, columns, line_end="\r\n", last_end="\r\n"):
    """Return cells that count up from 0. Excel ends every line, and Google Sheets every line but the last."""
    lines = ["\t".join(str(row * columns + column) for column in range(columns)) for row in range(rows)]
    return line_end.join(lines) + last_end


def shown_input(page):
    caption = grid(page, "input").locator("figcaption").text_content()
    return np.reshape(values(page, "input"), [int(word) for word in caption.split() if word.isdigit()])


def paste_outside(page, text, html=""):
    page.click("#route")
    return paste(page, text, html)


@pytest.mark.parametrize("place", ["#route", "#input"])
def test_the_size_follows_a_pasted_block(page, place):
    page.click(place)
    for shape, ends in [((4, 9), ["\r\n"] * 2), ((4, 5), ["\n", ""]), ((1, 7), ["\n"] * 2), ((15, 2), ["\r", ""])]:
        np.testing.assert_equal(
            shown_input(paste(page, block(*shape, *ends), TABLE)), np.arange(np.prod(shape)).reshape(shape)
        )
        assert shown_input(page).shape == shape
        page.keyboard.press("Control+A")
    assert page.get_by_text("sample 90").is_visible()
    assert shown_input(settle(page.reload() and page)).shape == (15, 2)
    choose(page, size="5,6")
    assert "as 15 \N{MULTIPLICATION SIGN} 2" in page.text_content("#input-error")


def test_a_block_keeps_the_rank_where_it_can(page):
    choose(page, "1d")
    assert shown_input(paste_outside(page, block(1, 9))).shape == (9,)
    assert shown_input(paste_outside(page, block(5, 1))).shape == (5,)
    assert shown_input(paste_outside(page, block(2, 3))).shape == (2, 3)
    choose(page, "3d", size="2,2,3")
    assert shown_input(paste_outside(page, block(4, 3))).shape == (2, 2, 3)
    assert shown_input(paste_outside(page, block(4, 5))).shape == (1, 4, 5)


def test_cells_are_read_as_the_spreadsheet_shows_them(page):
    for text, html, want in [
        ("1,5\t2\r\n-0,25\t1,250\r\n", TABLE, [[1.5, 2], [-0.25, 1.25]]),
        ("1,250\t2.5\n1,000,000\t1.5E+03", TABLE, [[1250, 2.5], [1e6, 1500]]),
        ("1.250,5\t1.250\n1\N{NO-BREAK SPACE}250\t\N{MINUS SIGN}3", TABLE, [[1250.5, 1250], [1250, -3]]),
        ("\t\t\n\t1.250\t 2 \t\n\t3\t4\t\n\t\t\t\n", TABLE, [[1.25, 2], [3, 4]]),
        ("1\r\nnan\r\n-inf\r\n", "", [[1], [np.nan], [-np.inf]]),
        ("1,5\r\n2,5\r\n1 250\r\n", TABLE, [[1.5], [2.5], [1250]]),
        ("1,5\n2\n3,5", "", [[1.5], [2], [3.5]]),
        ('"1"\t"2"\n  \n"3"\t"4"', "", [[1, 2], [3, 4]]),
        ("1,2,3\n4,5,6", "", [[1, 2, 3], [4, 5, 6]]),
        ("[[1,2],\n [3,4]]", "", [[1, 2], [3, 4]]),
    ]:
        assert paste_outside(page, text, html).text_content("#request-error") == "", text
        np.testing.assert_array_equal(shown_input(page), np.array(want, float), strict=True)
    assert page.get_by_text("sample 90").is_visible()


def test_a_bad_cell_is_named_by_its_row_and_column(page):
    for text, html, cause in [
        ("1\t2\t3\n4\t\t6\n", TABLE, "row 2, column 2 is blank"),
        ("1\t2\t3\n4\t5\n", TABLE, "row 2, column 3 is blank"),
        ("1\t2\n\t\n3\t4", TABLE, "row 2, column 1 is blank"),
        ("1\n\n3\n", TABLE, "row 2, column 1 is blank"),
        ("1\n\n3\n", "", "row 2, column 1 is blank"),
        ("1\t1,250\n3\t4", TABLE, 'row 1, column 2, "1,250", may mean 1250 or 1.25'),
        ("1,5\t2.5", TABLE, 'row 1, column 1, "1,5", has a decimal comma, but row 1, column 2 does not'),
        ("1,5\n2,5\n3,5\n4,5\n5,5", "", 'row 1, column 1, "1,5", may be one number or two'),
        ("1\n#N/A\n3", "", 'row 2, column 1, "#N/A", is not a number'),
        ("height\twidth\n1\t2", TABLE, 'row 1, column 1, "height", is not a number'),
        ("1\t<b>2</b>", TABLE, '"<b>2</b>", is not a number'),
        (block(100, 100), TABLE, "at most 1728 cells, and this input has 10000"),
    ]:
        assert cause in paste_outside(page, text, html).text_content("#request-error"), text
    assert page.get_by_text("sample 90").is_visible()


def test_a_paste_among_ones_own_values_only_edits_them(page):
    choose(page, input="1 2\n3 ")
    assert shown_input(paste(page, "4")).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("text", ["", "photo 2.png"], ids=["alone", "with its name"])
def test_a_pasted_picture_is_a_picture(page, text):
    before = values(page, "input")
    paste_outside(page, text).get_by_text("image.png 90").wait_for()
    assert values(settle(page), "input") == before
