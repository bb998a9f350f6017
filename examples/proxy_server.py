"""What the two example proxies share: the command line, the HTTP server and the client."""

import argparse
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

MOST_BODY_BYTES = 256 << 20

Json = dict[str, Any]


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", required=True, help="the context server's URL")
    parser.add_argument("--generation", required=True, help="the generation server's URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    return parser


def credentials(request: web.Request) -> dict[str, str]:
    return {name: request.headers[name] for name in ("Authorization",) if name in request.headers}


class ProxyServer(ABC):
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.context: str = arguments.context.rstrip("/")
        self.generation: str = arguments.generation.rstrip("/")

    @abstractmethod
    async def complete(self, request: web.Request, body: Json) -> web.StreamResponse: ...

    def run(self) -> None:
        application = web.Application(client_max_size=MOST_BODY_BYTES)
        application.cleanup_ctx.append(self._connect)
        application.router.add_get("/health", _health)
        for route in ("/v1/chat/completions", "/v1/completions"):
            application.router.add_post(route, self._handle)
        # A client that leaves then ends its request on the servers too.
        web.run_app(application, host=self.arguments.host, port=self.arguments.port, handler_cancellation=True)

    async def _connect(self, _: web.Application) -> AsyncIterator[None]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=10)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self.http:
            yield

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        try:
            body = dict(await request.json())
        except (TypeError, ValueError):
            raise web.HTTPBadRequest(text="the body must be a JSON object") from None
        try:
            return await self.complete(request, body)
        except aiohttp.ClientConnectorError as error:
            raise web.HTTPBadGateway(text=str(error)) from None


async def _health(_: web.Request) -> web.Response:
    return web.Response()
