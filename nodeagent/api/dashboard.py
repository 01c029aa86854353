"""The dashboard's page, as one document that may load nothing else."""

import asyncio
import base64
import functools
import hashlib
from pathlib import Path

from aiohttp import web

from nodeagent.api.routes import Route
from nodeagent.model.permissions import ANYONE

_PAGE = Path(__file__).with_name("page")
_STYLES = ("page", "tables", "figures")
# They become one script, in which a file may use at once only what those before it define.
_SCRIPTS = (
    *("elements", "wording", "clock", "address", "agent", "feed", "freshness", "widgets"),
    *("summary", "hosts", "job_table", "queue", "events", "chart", "usage", "overview", "search"),
    *("host_view", "grid", "attempts", "log_reader", "log_view", "job_view", "main"),
)


def dashboard_routes() -> list[Route]:
    return [Route("GET", "/v1/dashboard", ANYONE, _page)]


async def _page(request: web.Request) -> web.Response:
    html, policy = await asyncio.to_thread(_assemble)
    headers = {"Content-Security-Policy": policy}
    return web.Response(text=html, content_type="text/html", headers=headers)


@functools.cache
def _assemble() -> tuple[str, str]:
    def read(name: str) -> str:
        return (_PAGE / name).read_text("utf-8")

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style = "\n".join(read(f"{name}.css") for name in _STYLES)
    script = "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    html = read("page.html").replace("/*style*/", style).replace("/*script*/", script)
    # With trusted types required and none allowed, the browser refuses to turn text into markup.
    policy = (
        f"default-src 'none'; style-src {source(style)}; script-src {source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return html, policy
