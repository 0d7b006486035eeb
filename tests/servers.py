"""A real server on loopback, in a thread of the test's own process."""

import threading
from contextlib import contextmanager

import requests

from virreq_sdk.serve import Settings, create_app, listen, server_for


class Client(requests.Session):
    def __init__(self, url, service=None):
        super().__init__()
        self.url, self.service, self.trust_env = url, service, False

    def request(self, method, path, **options):
        return super().request(method, self.url + path, **{"timeout": 600, **options})

    def ask(self, method, path, **options):
        answer = self.request(method, path, **options)
        assert answer.ok, answer.text
        return answer.json()

    def open(self, image, **query):
        """The address of a new scene."""
        return "/api/scenes/" + self.ask("POST", "/api/scenes", data=image, params=query)["id"]


@contextmanager
def serving(recognizer, **settings):
    app = create_app(recognizer, Settings(**settings))
    with listen("127.0.0.1", 0) as listener:
        url, server = f"http://127.0.0.1:{listener.getsockname()[1]}", server_for(app)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with Client(url, app.state.service) as client:
                client.ask("GET", "/health")
                yield client
        finally:
            server.should_exit = True
            thread.join()
