"""The socket, and uvicorn on it."""

import socket

import uvicorn
from fastapi import FastAPI

from virreq_sdk.errors import InputError

MAX_CONNECTIONS = 512


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).split(" (")[0]
        raise InputError(f"cannot listen on {host}:{port} ({cause}): choose another --port or --host") from None
    # Connections inherit this. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def server_for(app: FastAPI) -> uvicorn.Server:
    """Start it with `.run([listener])`."""
    return uvicorn.Server(
        uvicorn.Config(app, log_level="warning", ws="none", limit_concurrency=MAX_CONNECTIONS, timeout_keep_alive=75)
    )
