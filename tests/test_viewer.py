"""The viewer in a real browser. Set VIRREQ_SCREENSHOTS to a folder to keep a picture of each test's end."""

import base64
import io
import json
import os
import shutil
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from pycocotools import mask as coco_mask

from tests.servers import serving
from tests.shapes import disc, encoded, iou, noise, rectangle
from virreq_sdk import Recognizer
from virreq_sdk.demo import installed_photo
from virreq_sdk.formats import tree_file

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH: apt-get install chromium")

PATIENCE = 300_000  # milliseconds, for a machine that is slow or busy
NOISE = encoded(Image.fromarray(noise(90, 60)), "PNG")
DROP = """([name, data]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


class Viewer:
    """What a person does on the page. Each step waits for its answer."""

    def __init__(self, page, client):
        self.page, self.client = page, client

    def settle(self):
        self.page.wait_for_selector("body[aria-busy=false]", state="attached")

    def drop(self, name, data):
        self.page.evaluate(DROP, [name, base64.b64encode(data).decode()])
        self.settle()

    def type(self, text):
        self.page.keyboard.type(text)
        self.press("Enter")

    def press(self, key):
        self.page.keyboard.press(key)
        self.settle()

    def button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()
        self.settle()

    def at(self, x, y):
        frame = self.page.locator("#photo").bounding_box()
        scale = frame["width"] / self.page.evaluate("document.getElementById('photo').naturalWidth")
        return frame["x"] + (x + 0.5) * scale, frame["y"] + (y + 0.5) * scale

    def click(self, x, y, shift=False):
        if shift:
            self.page.keyboard.down("Shift")
        self.page.mouse.click(*self.at(x, y))
        self.page.keyboard.up("Shift")
        self.settle()

    def drag(self, x0, y0, x1, y1, button="left"):
        start, end = self.at(x0, y0), self.at(x1, y1)
        self.page.mouse.move(*start)
        self.page.mouse.down(button=button)
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up(button=button)
        self.settle()

    def row(self, label):
        return self.page.get_by_role("treeitem").filter(has=self.page.get_by_text(label, exact=True)).last

    def labels(self):
        return self.page.locator("#tree .name").all_inner_texts()[1:]

    def node(self, label):
        """The newest node of that label, as the server has it."""
        nodes = self.client.ask("GET", f"/api/scenes/{self.page.url.split('#')[1]}")["nodes"]
        node = max((node for node in nodes if node["label"] == label), key=lambda node: node["id"])
        return node | {"mask": coco_mask.decode(node["mask"]).astype(bool)}

    def download(self, button):
        with self.page.expect_download() as download:
            self.button(button)
        return download.value


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments, timeout=PATIENCE)


@pytest.fixture
def viewing(browser, request):
    """Opens the page of a new server. No test may cause a script error, a dialog or a request to another site."""

    @contextmanager
    def viewing(recognizer, **settings):
        with serving(recognizer, **settings) as client, browser.new_context(reduced_motion="reduce") as context:
            page, faults, requests = context.new_page(), [], []
            page.set_default_timeout(PATIENCE)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda sent: requests.append(sent.url))
            page.goto(client.url)
            yield Viewer(page, client)
            if folder := os.environ.get("VIRREQ_SCREENSHOTS"):
                page.screenshot(path=Path(folder, f"{request.node.name}.png"))
        assert faults == []
        assert all(url.removeprefix("blob:").startswith(client.url) for url in requests)

    return viewing


def test_the_whole_flow(viewing, recognizer):
    photo = installed_photo("astronaut.png")
    with viewing(recognizer) as viewer:
        page = viewer.page
        viewer.drop("astronaut.png", photo.read_bytes())
        viewer.type("person, flag, giraffe")
        assert viewer.labels() == ["person", "flag"]
        expect(page.get_by_role("alert")).to_have_text("Not found: giraffe")

        page.mouse.move(*viewer.at(30, 150))
        expect(page.locator(".row.hover .name")).to_have_text("flag")
        viewer.row("person").hover()
        expect(page.locator("path.hover")).to_have_attribute("data-node", str(viewer.node("person")["id"]))

        viewer.click(130, 350)
        person = viewer.node("person")
        assert (person["kind"], person["mask"][350, 130], person["mask"][150, 30]) == ("instance", True, False)
        viewer.drag(15, 10, 370, 511)
        assert viewer.node("person")["id"] == person["id"]
        assert viewer.node("person")["mask"][120, 225]
        viewer.click(225, 120, shift=True)
        viewer.click(420, 420, shift=True)
        assert (viewer.node("person")["exclude"], viewer.node("person")["include"][-1]) == ([[225, 120]], [420, 420])
        viewer.press("Control+z")
        viewer.button("Undo")
        assert viewer.node("person")["exclude"] == []

        viewer.type("face, hair, jacket")
        assert (viewer.node("hair")["parent"], viewer.node("hair")["mask"][35, 225]) == (person["id"], True)
        viewer.row("hair").dblclick()
        viewer.type("fringe")
        viewer.row("flag").click()
        viewer.button("Delete")
        assert ("fringe" in viewer.labels(), "hair" in viewer.labels(), "flag" in viewer.labels()) == (
            True,
            False,
            False,
        )
        viewer.button("Undo")
        viewer.row("flag").click()
        viewer.button("or find each instance in it")
        assert viewer.node("flag")["kind"] == "instance"

        viewer.press("Escape")
        page.keyboard.type("shuttle")
        viewer.drag(350, 0, 470, 290)
        assert viewer.node("shuttle")["mask"][150, 400]

        tree = viewer.download("Download tree")
        scene = recognizer.restore(tree.path(), photo)
        assert (tree.suggested_filename, [n.label for n in scene.walk()][1:]) == ("astronaut.png.json", viewer.labels())
        with zipfile.ZipFile(viewer.download("Download COCO").path()) as archive:
            coco = json.loads(archive.read("annotations/instances_default.json"))
        [fringe] = [each["id"] for each in coco["categories"] if each["name"] == "person/fringe"]
        [mask] = [
            coco_mask.decode(each["segmentation"]) for each in coco["annotations"] if each["category_id"] == fringe
        ]
        assert np.array_equal(mask, scene.find("person/fringe")[0].mask)

        labels = viewer.labels()
        page.reload()
        viewer.settle()
        assert viewer.labels() == labels


def test_clicks_hit_an_exif_rotated_photograph_at_any_zoom(viewing, recognizer):
    ball = disc((300, 200), 50, 230, 30)
    upright = np.where(ball[..., None], (220, 30, 30), (235, 235, 235)).astype(np.uint8)
    tags = Image.Exif()
    tags[0x0112] = 6
    with viewing(recognizer) as viewer:
        viewer.drop("turned.jpg", encoded(Image.fromarray(np.rot90(upright)), "JPEG", exif=tags))
        x, y = viewer.at(50, 230)
        assert Image.open(io.BytesIO(viewer.page.screenshot())).getpixel((x, y))[:3] == pytest.approx(
            (220, 30, 30), abs=9
        )

        fitted = viewer.page.locator("#photo").bounding_box()
        percent = viewer.page.locator("#fit").inner_text()
        viewer.page.mouse.move(x, y)
        viewer.page.mouse.wheel(0, -200)
        expect(viewer.page.locator("#fit")).not_to_have_text(percent)
        assert viewer.at(50, 230) == pytest.approx((x, y), abs=1)
        viewer.drag(50, 230, 90, 200, button="right")
        assert viewer.at(50, 230)[0] > x + 50
        viewer.click(50, 230)
        assert viewer.node("object")["include"] == [[50, 230]]
        assert iou(viewer.node("object")["mask"], ball) > 0.9
        viewer.press("0")
        assert viewer.page.locator("#photo").bounding_box() == fitted


def test_hostile_labels_and_names_stay_text(viewing, tiny_recognizer):
    label = "<img src=x onerror=alert(1)>"
    with viewing(tiny_recognizer) as viewer:
        viewer.drop(f"{label}.png", NOISE)
        viewer.page.keyboard.type(label)
        viewer.click(40, 30)
        viewer.row(label).hover()
        for place in ("#tree .row.instance .name", "#target", ".tag"):
            expect(viewer.page.locator(place)).to_have_text(label)
        viewer.page.get_by_label("Split").fill(f"{label}, {label}")
        viewer.press("Enter")
        expect(viewer.page.get_by_role("alert")).to_contain_text(label)
        assert viewer.page.locator("img[src=x]").count() == 0


def test_a_saved_tree_is_drawn_to_the_pixel(viewing, tiny_recognizer):
    ring = disc((60, 90), 30, 30, 25) & ~disc((60, 90), 30, 30, 15) | disc((60, 90), 30, 30, 4)
    masks = [ring, noise(90, 60)[..., 0] > 127, np.ones((60, 90), bool), rectangle((60, 90), 89, 59, 90, 60)]
    scene = tiny_recognizer.open(NOISE)
    ids = [scene.attach(mask, "shape").id for mask in masks]
    filled = """(path) => Array.from({ length: 60 }, (_, y) => Array.from({ length: 90 }, (_, x) =>
        +path.isPointInFill(new DOMPoint(x + 0.5, y + 0.5))).join(""))"""
    with viewing(tiny_recognizer) as viewer:
        viewer.drop("a.png", NOISE)
        viewer.drop("a.png.json", json.dumps(tree_file.to_dict(scene)).encode())
        for id, mask in zip(ids, masks, strict=True):
            rows = viewer.page.locator(f"path[data-node='{id}']").evaluate(filled)
            assert np.array_equal([[cell == "1" for cell in row] for row in rows], mask)


def test_a_token_is_asked_for_and_a_bad_file_is_explained(viewing, tiny_recognizer):
    with viewing(tiny_recognizer, token="s3cret") as viewer:
        viewer.page.get_by_label("token").fill("s3cret")
        viewer.press("Enter")
        viewer.drop("notes.txt", b"not an image")
        expect(viewer.page.get_by_role("alert")).to_contain_text("is not an image")
        viewer.drop("a.png", NOISE)
        viewer.page.locator(".thumb").hover()
        viewer.button("Close a.png")
        expect(viewer.page.get_by_text("Drop a photograph here")).to_be_visible()


def test_teaching_helps_the_next_photograph(viewing, recognizer, tmp_path):
    """A part number means nothing to the models until they are shown the part, here from another camera."""
    first, second = (installed_photo(f"motorcycle_{eye}.png") for eye in ("left", "right"))
    name, on_it = "unit 7", np.s_[280:300, 340:380]
    assert name not in recognizer.open(second).decompose([name])
    with viewing(recognizer, taught_folder=tmp_path) as viewer:
        viewer.drop(first.name, first.read_bytes())
        viewer.type("motorcycle")
        viewer.row("motorcycle").dblclick()
        viewer.type(name)
        viewer.button("Teach from this")
        expect(viewer.page.get_by_text("Taught from 1 photograph")).to_be_visible()

        viewer.drop(second.name, second.read_bytes())
        taught = viewer.node(name)["mask"]
        assert taught[on_it].all()
        assert taught.mean() < 0.6
        viewer.button("Save bundle")
    [saved] = tmp_path.iterdir()
    assert iou(Recognizer.load(saved, "cpu").open(second).decompose([name])[name].mask, taught) > 0.99
    shutil.rmtree(saved)
