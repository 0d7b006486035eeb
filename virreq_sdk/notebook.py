"""How a node shows itself in Jupyter and its kin."""

import base64
import html
import io

from virreq_sdk.tree import Node, Scene

MAX_SIDE = 1600


def as_html(node: Node) -> str:
    """A scene's picture or a node's cut-out, above its tree."""
    picture = node.render() if isinstance(node, Scene) else node.crop()
    picture.thumbnail((MAX_SIDE, MAX_SIDE))
    buffer = io.BytesIO()
    picture.save(buffer, "WEBP", quality=90, method=1)  # small, and it keeps a cut-out's transparency
    source = f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return (
        f'<img src="{source}" alt="{html.escape(node.label)}" style="max-width: 100%">'
        f'<pre style="max-height: 24em; overflow: auto">{html.escape(str(node))}</pre>'
    )
