"""What every request passes before any work is done: who sent it, how large it is, and whether there is room."""

import re
import secrets
import time

import anyio
from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from virreq_sdk.serve.metrics import Metrics
from virreq_sdk.serve.settings import MB, Settings

MAX_JSON_MB = 2
UPLOAD_SECONDS = 120  # a client that stalls may not keep its place for ever
RETRY_SOON = {"Retry-After": "1"}
HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'; base-uri 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?")
_UPLOAD = re.compile(r"/api/(parse|scenes|scenes/[^/]+/tree)")


class Guard:
    """ASGI middleware. It runs on the event loop alone, so its count needs no lock."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self.app, self.settings, self.metrics = app, settings, metrics
        self.admitted = 0
        metrics.gauge("requests_admitted", "Requests at work or waiting.", lambda: self.admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start, status = time.perf_counter(), 500

        async def answer(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *HEADERS]
            await send(message)

        try:
            self._check_sender(Request(scope))
            await (self._admit if scope["path"].startswith("/api/") else self.app)(scope, receive, answer)
        except HTTPException as refusal:
            await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(scope, receive, answer)
        finally:
            self.metrics.observe(getattr(scope.get("route"), "name", "other"), status, time.perf_counter() - start)

    def _check_sender(self, request: Request) -> None:
        host = request.headers.get("host", "").lower()
        if not ((name := _HOST.fullmatch(host)) and self.settings.answers_to(name[1] or name[2])):
            raise HTTPException(403, "this server does not answer to that Host: start it with --allow-host")
        if request.headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "requests from the pages of other sites are refused")
        if self.settings.token and request.scope["path"].startswith(("/api/", "/metrics")):
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), self.settings.token.encode()):
                detail = "send the server's token as 'Authorization: Bearer TOKEN'"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request's body is read only once it has a place, so memory is bounded by places times size."""
        if self.admitted >= self.settings.workers + self.settings.queue:
            raise HTTPException(503, "the server is busy: try again shortly", RETRY_SOON)
        self.admitted += 1
        try:
            if (body := await self._read(Request(scope), receive)) is None:
                await JSONResponse({"detail": "the upload was broken off"}, 400)(scope, receive, send)
                return
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self.app(scope, replay, send)
        finally:
            self.admitted -= 1

    async def _read(self, request: Request, receive: Receive) -> bytes | None:
        limit = self.settings.max_upload_mb if _UPLOAD.fullmatch(request.scope["path"]) else MAX_JSON_MB
        too_large = HTTPException(413, f"this request takes at most {limit} MB")
        if int(request.headers.get("content-length", 0)) > limit * MB:
            raise too_large
        body = bytearray()
        with anyio.move_on_after(UPLOAD_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > limit * MB:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
        return None
