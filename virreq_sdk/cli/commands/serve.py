"""`virreq serve`."""

import json
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.cli import options
from virreq_sdk.recognizer import Recognizer


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8765,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[str | None, typer.Option(envvar="VIRREQ_TOKEN", help="The secret that clients send.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A name under which clients reach the server.")] = None,
    open_browser: Annotated[bool, typer.Option("--open", help="Open the viewer in a browser.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="Requests in the models at once.")] = 2,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait. Further ones get 503.")] = 16,
    max_upload_mb: Annotated[int, typer.Option(min=1, help="The largest image file.")] = 50,
    max_megapixels: Annotated[int, typer.Option(min=1, help="The largest image.")] = 120,
    max_scenes: Annotated[int, typer.Option(min=1, help="Open scenes. Further ones get 429.")] = 500,
    cache_mb: Annotated[int, typer.Option(min=0, help="Memory for decoded pixels and features.")] = 1024,
    trees_mb: Annotated[int, typer.Option(min=1, help="Memory for masks and their undo steps.")] = 1024,
    out: Annotated[Path, typer.Option(help="The folder in which taught bundles are saved.")] = Path("virreq-taught"),
    as_json: options.JsonOption = False,
    bundle: options.BundleOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    effort: options.EffortOption = "balanced",
) -> None:
    """Serve the click viewer and the JSON API."""
    from virreq_sdk.serve import Settings, create_app, listen, server_for  # `--help` works without the extra

    limits = workers, queue, max_upload_mb, max_megapixels, max_scenes, cache_mb, trees_mb
    settings = Settings(host, token, tuple(allow_host or ()), *limits, taught_folder=out)
    with listen(host, port) as listener:  # first, so that a port in use is told before a bundle is built
        recognizer = Recognizer.load(bundle, device, threads, effort)
        server = server_for(create_app(recognizer, settings))
        name = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        url = f"http://{name}:{listener.getsockname()[1]}/"
        text = f"The viewer is at {url} and runs on {recognizer.device}. Ctrl-C stops it, and closes all scenes."
        print(json.dumps({"url": url, "device": recognizer.device}) if as_json else text, flush=True)
        if open_browser:
            webbrowser.open(url)
        with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has shut down
            server.run([listener])
