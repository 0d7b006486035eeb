"""The HTTP service, through a real socket."""

import gc
import io
import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from pycocotools import mask as coco_mask

from tests.pages import blocks
from tests.servers import Client, serving
from tests.shapes import encoded, noise
from virreq_sdk import InputError, Knowledge
from virreq_sdk.formats import tree_file
from virreq_sdk.serve import listen

IMAGES = [encoded(Image.fromarray(noise(90, 60, seed)), "PNG") for seed in range(8)]
IMAGE = IMAGES[0]
ROAD = {"labels": "road, sky", "others": False}
CLICK = {"point": [30, 20], "label": "car"}


@pytest.fixture(scope="module")
def client(tiny_recognizer):
    with serving(tiny_recognizer, max_upload_mb=1, max_megapixels=1) as client:
        yield client


def gauge(client, name):
    return next(
        f.samples[0].value for f in text_string_to_metric_families(client.get("/metrics").text) if f.name == name
    )


def assert_same(view, scene):
    nodes = list(scene.walk())[1:]
    assert [(n["id"], n["parent"], n["label"]) for n in view["nodes"]] == [(n.id, n.parent.id, n.label) for n in nodes]
    for seen, node in zip(view["nodes"], nodes, strict=True):
        assert np.array_equal(coco_mask.decode(seen["mask"]), node.mask)


def test_one_shot_parse_equals_the_sdks(client, tiny_recognizer):
    query = {"things": "car[wheel]", "stuff": "road", "min_score": 0}
    tree = client.ask("POST", "/api/parse", data=IMAGE, params=query)
    scene = tiny_recognizer.parse(IMAGE, Knowledge("car[wheel]", "road"), min_score=0)
    assert tree["root"]["children"]
    assert tree["root"] == json.loads(json.dumps(tree_file.to_dict(scene)["root"]))
    assert_same(client.ask("POST", "/api/scenes", data=IMAGE, params=query), scene)


def test_requests_and_edits_equal_the_sdks(client, tiny_recognizer, tmp_path):
    url, scene = client.open(IMAGE), tiny_recognizer.open(IMAGE)
    scene.decompose(["road", "sky"], others=False)
    assert_same(client.ask("POST", f"{url}/nodes/0/decompose", json=ROAD), scene)
    car = scene.probe((30, 20), "car")
    assert client.ask("POST", f"{url}/nodes/0/probe", json=CLICK)["found"] == [car.id]
    car.refine(box=(10, 5, 60, 50)).rename("van")
    client.ask("POST", f"{url}/nodes/{car.id}/refine", json={"box": [10, 5, 60, 50]})
    renamed = client.ask("PATCH", f"{url}/nodes/{car.id}", json={"label": "van"})
    assert_same(renamed, scene)
    assert all(coco_mask.decode(node["mask"])[node["anchor"][1], node["anchor"][0]] for node in renamed["nodes"])

    removed = client.ask("DELETE", f"{url}/nodes/{car.id}")
    assert len(removed["nodes"]) == len(renamed["nodes"]) - 1
    assert client.ask("POST", f"{url}/undo")["nodes"] == renamed["nodes"]
    assert client.ask("POST", f"{url}/redo")["nodes"] == removed["nodes"]

    car.remove()
    (tmp_path / "tree.json").write_bytes(saved := client.get(f"{url}/tree").content)
    assert tiny_recognizer.restore(tmp_path / "tree.json", IMAGE).removed == scene.removed
    assert_same(client.ask("PUT", f"{client.open(IMAGE)}/tree", data=saved), scene)
    assert client.put(f"{client.open(IMAGES[1])}/tree", data=saved).status_code == 422
    assert client.put(f"{url}/tree", data=saved).status_code == 409
    assert [client.delete(url).status_code, client.get(url).status_code] == [204, 404]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/api/scenes", b"", 422, "empty"),
        ("POST", "/api/scenes", IMAGE[:900], 422, "truncated"),
        ("POST", "/api/scenes", bytes(1 << 20 | 1), 413, "at most 1 MB"),
        ("POST", "/api/scenes", iter([bytes(1 << 19)] * 3), 413, "at most 1 MB"),
        ("POST", "/api/scenes", encoded(Image.new("1", (2000, 2000)), "PNG"), 413, "1 megapixels"),
        ("POST", "/api/parse", IMAGE, 422, "say what to look for"),
        ("POST", "/api/parse?things=car[wheel", IMAGE, 422, "']' is missing"),
        ("POST", "SCENE/nodes/0/probe", {"point": [90, 0]}, 422, "outside the 90x60 image"),
        ("POST", "SCENE/nodes/0/probe", {"point": "here"}, 422, "body.point"),
        ("POST", "SCENE/nodes/0/probe", {}, 422, "a point or a box"),
        ("POST", "SCENE/nodes/0/decompose", {"labels": ["\ud800"]}, 422, "nicode"),
        ("POST", "SCENE/nodes/0/refine", {"include": [[1, 1]]}, 422, "only an instance"),
        ("POST", "SCENE/nodes/0/instances", None, 422, "only a region"),
        ("POST", "SCENE/nodes/7/decompose", ROAD, 404, "no node 7"),
        ("DELETE", "SCENE/nodes/0", None, 422, "cannot be removed"),
        ("PUT", "SCENE/tree", b"{}", 422, "the upload is not a saved tree"),
        ("GET", "SCENE/coco", None, 422, "empty"),
        ("PUT", "/api/teaching", {"scenes": []}, 422, "nothing to teach"),
        ("POST", "/api/teaching/save", None, 422, "nothing was taught"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_get_a_cause(client, method, path, body, status, cause):
    path = path.replace("SCENE", client.open(IMAGE))
    answer = client.request(method, path, **{"json" if isinstance(body, dict) else "data": body})
    assert answer.status_code == status
    assert cause in answer.json()["detail"]


def test_no_path_that_a_client_names_is_read_or_written(client, tmp_path):
    photo, knowledge = tmp_path / "private.png", tmp_path / "private.yaml"
    photo.write_bytes(IMAGES[1])
    knowledge.write_text("things: [car]")
    assert client.post("/api/scenes", data=str(photo), params={"name": str(photo)}).status_code == 422
    assert client.post("/api/parse", data=IMAGE, params={"preset": str(knowledge)}).status_code == 422
    assert client.get("/%2e%2e/app.py").status_code == 404
    for name in [str(photo), "..\\..\\private.png", "../private"]:
        url = client.open(IMAGE, name=name)
        client.ask("POST", f"{url}/nodes/0/probe", json=CLICK)
        with zipfile.ZipFile(io.BytesIO(client.get(f"{url}/coco").content)) as archive:
            assert archive.read("images/default/private.png") == IMAGE
    assert photo.read_bytes() == IMAGES[1]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example", "Origin": "http://127.0.0.1.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(client, headers, status):
    assert [client.get(path, headers=headers).status_code for path in ("/", "/api/scenes")] == [status] * 2


def test_a_token_guards_all_but_the_page_and_health(tiny_recognizer):
    with serving(tiny_recognizer, token="s3cret", allowed_hosts=("Vision.example",)) as client:

        def statuses(**headers):
            return [
                client.get(path, headers=headers).status_code for path in ("/", "/health", "/api/scenes", "/metrics")
            ]

        for wrong in ["", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é"]:
            assert statuses(Authorization=wrong) == [200, 200, 401, 401]
        for host, status in [("vision.example", 200), ("192.0.2.1:80", 200), ("other.example", 403)]:
            assert statuses(Authorization="Bearer s3cret", Host=host) == [status] * 4
        assert client.ask("GET", "/openapi.json")["components"]["securitySchemes"]


def test_overload_is_refused_and_passes(tiny_recognizer, monkeypatch):
    gate, parse = threading.Event(), tiny_recognizer.parse
    monkeypatch.setattr(tiny_recognizer, "parse", lambda *given, **options: gate.wait() and parse(*given, **options))
    with (
        serving(tiny_recognizer, workers=1, queue=1, max_scenes=2) as client,
        ThreadPoolExecutor() as pool,
        ExitStack() as stack,
    ):
        stack.callback(gate.set)
        held = [pool.submit(Client(client.url).post, "/api/parse?stuff=road", data=IMAGE) for _ in range(2)]
        while gauge(client, "virreq_requests_admitted") < 2:
            assert not any(each.done() for each in held)
            gate.wait(0.02)
        refused = client.post("/api/scenes", data=IMAGE)
        assert (refused.status_code, refused.headers["Retry-After"], client.get("/health").ok) == (503, "1", True)
        gate.set()
        assert [each.result().status_code for each in held] == [200, 200]
        while gauge(client, "virreq_requests_admitted"):
            pass
        first, _ = client.open(IMAGE), client.open(IMAGE)
        assert client.post("/api/scenes", data=IMAGE).status_code == 429
        client.delete(first)
        assert client.post("/api/scenes", data=IMAGE).status_code == 201
        assert 'operation="open_scene",status="429"} 1.0' in client.get("/metrics").text


def test_full_trees_refuse_more_but_can_be_downloaded(tiny_recognizer):
    with serving(tiny_recognizer, trees_mb=1) as client:
        url = client.open(encoded(Image.new("1", (3000, 3000)), "PNG"))
        assert client.post(f"{url}/nodes/0/probe", json=CLICK).status_code == 429
        assert [client.get(f"{url}/tree").status_code, client.delete(url).status_code] == [200, 204]
        client.open(IMAGE)


def test_clients_at_once_lose_nothing_when_features_are_dropped(tiny_recognizer):
    with serving(tiny_recognizer, cache_mb=0) as client, ThreadPoolExecutor(8) as pool:
        urls = [client.open(image) for image in IMAGES]

        def ask_all(path, body=None):
            return list(pool.map(lambda url: Client(client.url).ask("POST", url + path, json=body), urls))

        ask_all("/nodes/0/probe", CLICK)
        client.ask("POST", f"{urls[0]}/nodes/0/decompose", json=ROAD)
        awake = [session.scene.photo is not None for session in client.service.sessions]
        assert awake == [True] + [False] * 7
        assert gauge(client, "virreq_cached_bytes") > 2 * 90 * 60 * 3  # features count, beside the pixels
        client.ask("POST", f"{urls[0]}/undo")
        for image, view in zip(IMAGES, ask_all("/nodes/1/refine", {"box": [10, 5, 60, 50]}), strict=True):
            scene = tiny_recognizer.open(image)
            scene.probe((30, 20), "car").refine(box=(10, 5, 60, 50))
            assert_same(view, scene)
        assert [view["nodes"][0]["include"] for view in ask_all("/undo")] == [[[30, 20]]] * 8


def test_schemathesis_finds_no_server_error(tiny_recognizer, tmp_path):
    with serving(tiny_recognizer, taught_folder=tmp_path / "taught") as client:
        # Made-up ids would hardly get past 404, so a real scene is named. Its deletion is tried apart.
        url = client.open(IMAGE)
        client.ask("POST", f"{url}/nodes/0/probe", json=CLICK)
        (tmp_path / "schemathesis.toml").write_text(
            f'[parameters]\n"path.scene" = "{url.split("/")[-1]}"\n"path.node" = 1\n'
            '[[operations]]\ninclude-method = "DELETE"\nparameters = { "path.scene" = "absent" }\n'
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.url}/openapi.json", "--seed", "1"]
        command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "12", "--request-timeout", "300"]
        ran = subprocess.run([*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True)
        metrics = client.get("/metrics").text
    assert ran.returncode == 0, ran.stdout[-4000:] + ran.stderr[-2000:]
    assert all(f'operation="{name}",status="200"' in metrics for name in ("decompose", "rename", "get_coco"))
    assert 'status="5' not in metrics


def test_the_command_listens_on_loopback_and_stops_cleanly(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "virreq_sdk.cli", "serve", "--port", "0", "--json", "--bundle", tiny_bundle]
    with psutil.Popen([*command, "--device", "cpu"], stdout=subprocess.PIPE) as server:
        try:
            Client(json.loads(server.stdout.readline())["url"].rstrip("/")).open(IMAGE)
            assert {each.laddr.ip for each in server.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
            assert list(tmp_path.rglob("upload"))
        finally:
            server.terminate()
        assert server.wait(300) in (0, -signal.SIGTERM)
    assert not list(tmp_path.glob("virreq-*"))


def test_the_manuals_examples(client, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(IMAGE)
    [program], [command] = (
        [block.replace("http://127.0.0.1:8765", client.url) for block in blocks("serving", kind)]
        for kind in ("python", "bash")
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(program, {})
    assert "person" in capsys.readouterr().out
    if shutil.which("curl"):
        assert json.loads(subprocess.check_output(shlex.split(command)))["format"] == tree_file.FORMAT


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="another --port"):
        listen(*taken.getsockname())


def test_an_idle_scene_does_not_keep_replaced_lessons_in_memory(recognizer):
    with serving(recognizer) as client:
        scene = client.open(IMAGE)
        client.ask("POST", f"{scene}/nodes/0/decompose", json=ROAD)
        client.ask("PUT", "/api/teaching", json={"scenes": [scene.split("/")[-1]]})
        taught = client.ask("POST", f"{scene}/nodes/0/decompose", json=ROAD)
        lessons = weakref.ref(client.service.recognizer.lessons)
        client.ask("DELETE", "/api/teaching")
        gc.collect()
        assert lessons() is None
        assert client.ask("GET", scene)["nodes"] == taught["nodes"]
