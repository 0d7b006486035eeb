"""`virreq` in a process of its own: as a command, or as a server on loopback."""

import http.client
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import psutil

VIRREQ = [sys.executable, "-m", "virreq_sdk.cli"]


def virreq(*arguments: object) -> Any:
    """What a command prints with `--json`."""
    done = subprocess.run([*VIRREQ, *map(str, arguments), "--json"], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"virreq {arguments[0]} failed: {done.stderr}")
    return json.loads(done.stdout)


@contextmanager
def started(*options: str) -> Iterator[tuple[str, psutil.Process]]:
    with psutil.Popen([*VIRREQ, "serve", "--port", "0", "--json", *options], stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"], server
        finally:
            server.terminate()


class Client:
    def __init__(self, url: str) -> None:
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)

    def fetch(self, method: str, path: str, body: Any = None) -> bytes:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        self.connection.request(method, path, data, {"Content-Type": "application/json"} if data != body else {})
        answer = self.connection.getresponse()
        text = answer.read()
        if answer.status >= 300:
            raise RuntimeError(f"{method} {path}: {answer.status} {text!r}")
        return text

    def ask(self, method: str, path: str, body: Any = None) -> Any:
        return json.loads(self.fetch(method, path, body) or "null")

    def open(self, photo: bytes) -> str:
        """A new scene's address."""
        return f"/api/scenes/{self.ask('POST', '/api/scenes', photo)['id']}"
