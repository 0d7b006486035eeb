"""The HTTP service and its viewer. docs/serving.md describes them."""

from virreq_sdk.errors import require

require("fastapi", "uvicorn", "prometheus_client", extra="serve")

from virreq_sdk.serve.app import create_app  # noqa: E402
from virreq_sdk.serve.server import listen, server_for  # noqa: E402
from virreq_sdk.serve.settings import Settings  # noqa: E402

__all__ = ["Settings", "create_app", "listen", "server_for"]
