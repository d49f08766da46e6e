"""These functions use the explorer as a person does."""

import base64
import io
import json
import subprocess
import sys

import numpy as np

from harness.server import environment


def settle(page):
    page.locator(".results[aria-busy=false]").wait_for()
    return page


def choose(page, *labels, **fields):
    for label in labels:
        page.get_by_label(label, exact=True).check()
    for name, text in fields.items():
        page.fill(f"#{name}", text)
    settle(page)


def grid(page, name):
    return page.locator("#grids figure").filter(has=page.locator(f"figcaption:text-matches('^{name} ')"))


def values(page, name):
    return [float(text) for text in grid(page, name).locator("td").all_text_contents() if text]


def marked(page, name, kind):
    return grid(page, name).locator(f".{kind}").evaluate_all("nodes => nodes.map(node => node.dataset.cell)")


def readout_of(page, cell):
    grid(page, "output").locator(f"[data-cell='{cell}']").hover()
    return page.text_content("#readout")


def is_in_view(locator):
    return locator.evaluate("""node => {
        const box = node.getBoundingClientRect();
        return document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2) === node;
    }""")


def as_png(pixels):
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def paste(page, text, html=""):
    """Paste through the real clipboard, which also holds a picture, as it does after a spreadsheet's copy."""
    page.evaluate(
        """async (texts) => {
            const canvas = Object.assign(document.createElement("canvas"), {width: 144, height: 90});
            canvas.getContext("2d").fillRect(0, 0, 144, 90);
            const item = {"image/png": await new Promise((done) => canvas.toBlob(done))};
            for (const [type, text] of Object.entries(texts)) if (text) item[type] = new Blob([text], {type});
            await navigator.clipboard.write([new ClipboardItem(item)]);
        }""",
        {"text/plain": text, "text/html": html},
    )
    page.keyboard.press("Control+V")
    return settle(page)


def run_copied(page, language, env=None):
    page.get_by_label(language, exact=True).check()
    page.get_by_role("button", name="Copy").click()
    page.get_by_text("Copied.").wait_for()
    code = page.evaluate("navigator.clipboard.readText()")
    command = ["sh", "-c", code] if language == "curl" else [sys.executable, "-c", f"{code}\nprint(*output.flat)"]
    printed = subprocess.run(command, env=environment(env), capture_output=True, text=True, check=True).stdout
    last_line = printed.splitlines()[-1]
    numbers = json.loads(last_line)["output"]["data"] if language == "curl" else last_line.split()
    return code, [float(number) for number in numbers]


def drop(page, name, content):
    transfer = page.evaluate_handle(
        """([name, text]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
            return transfer;
        }""",
        [name, base64.b64encode(content).decode()],
    )
    page.dispatch_event("#picture", "drop", {"dataTransfer": transfer})


def last_picture(page):
    from PIL import Image

    png = base64.b64decode(page.locator("canvas").last.evaluate("canvas => canvas.toDataURL()").split(",")[1])
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).transpose(2, 0, 1)
