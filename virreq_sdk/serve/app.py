"""The application: the API behind its guard, health, metrics, and the viewer's page."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

import anyio.to_thread
import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer

from virreq_sdk.errors import InputError, VirreqError, one_line
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.serve.api import router
from virreq_sdk.serve.guard import Guard
from virreq_sdk.serve.metrics import Metrics
from virreq_sdk.serve.schemas import Health
from virreq_sdk.serve.service import Service
from virreq_sdk.serve.settings import Settings

PAGE = Path(__file__).with_name("page")
# Named here, since the system's own table may call a script plain text, which browsers refuse to run.
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def create_app(recognizer: Recognizer, settings: Settings | None = None) -> FastAPI:
    """An ASGI application. Its scenes live in its process, so it runs as one."""
    settings = settings or Settings()
    service, metrics = Service(recognizer, settings), Metrics()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        anyio.to_thread.current_default_thread_limiter().total_tokens = settings.workers + settings.queue
        yield
        service.close()

    # FastAPI's own documentation pages would load their scripts from another site.
    app = FastAPI(title="virreq", version=version("virreq"), docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.service = service
    app.add_middleware(Guard, settings=settings, metrics=metrics)
    # The guard checks the token. This only describes it.
    app.include_router(router, dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.token else [])
    for kind in (VirreqError, RequestValidationError, OSError, MemoryError):
        app.add_exception_handler(kind, _problem)

    metrics.gauge("scenes", "Scenes that are open.", lambda: len(service.sessions))
    metrics.gauge("cached_bytes", "Decoded pixels and features.", lambda: service.cached_bytes)
    metrics.gauge("tree_bytes", "Masks, with their undo steps.", lambda: service.tree_bytes)

    @app.get("/health", tags=["state"])
    async def health() -> Health:
        """Needs no token, and is answered however busy the models are."""
        return service.health()

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, tags=["state"])
    async def get_metrics() -> Response:
        """In Prometheus's text format."""
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    for file in (file for file in PAGE.iterdir() if file.suffix in MEDIA_TYPES):
        app.get("/" + file.name.removesuffix("index.html"), name="page", include_in_schema=False)(_serving(file))
    return app


def _serving(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def page() -> Response:
        return Response(content, media_type=MEDIA_TYPES[file.suffix])

    return page


async def _problem(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        status, detail = 422, f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    elif isinstance(error, InputError):
        status, detail = 422, str(error)
    else:  # a full disk, no memory, a damaged bundle or a lost device: the client is not at fault
        status, detail = 503, str(error) or "the server is out of memory"
    # As ASCII, since a message may quote broken Unicode.
    return Response(json.dumps({"detail": one_line(detail)}), status, media_type="application/json")
