"""A proxy for one context and one generation vLLM server, which carries each turn's cache to the next.

Start both servers with `bidirectional_kv_xfer`, and give the requests of one chat the same `conversation_id`.
vllm-router drops the parameters that this needs.
"""

import argparse
import hashlib
import json
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

PARAMS = "kv_transfer_params"
MOST_CONVERSATIONS = 4096
MOST_BODY_BYTES = 256 << 20


class Proxy:
    def __init__(self, context: str, generation: str) -> None:
        self._context, self._generation = context, generation
        self._held: OrderedDict[bytes, dict[str, Any]] = OrderedDict()

    async def connect(self, _: web.Application) -> AsyncIterator[None]:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=10)
        )
        async with self._http:
            yield

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            body = dict(await request.json())
        except (TypeError, ValueError):
            raise web.HTTPBadRequest(text="the body must be a JSON object") from None
        headers = {name: request.headers[name] for name in ("Authorization",) if name in request.headers}
        name = body.pop("conversation_id", None)
        conversation = b"" if name is None else hashlib.sha256(json.dumps([name, headers]).encode()).digest()

        prefill = body | {"max_tokens": 1, "stream": False}
        for limit in ("max_completion_tokens", "min_tokens", "stream_options"):
            prefill.pop(limit, None)
        # What the generation side answered last time goes to the context side as it is. It serves one request.
        prefill[PARAMS] = self._held.pop(conversation, None) or {"do_remote_decode": True}
        try:
            async with self._http.post(self._context + request.path, json=prefill, headers=headers) as answer:
                if not answer.ok:
                    return await self._relay(answer, request, b"")
                body[PARAMS] = (await answer.json()).get(PARAMS)
            async with self._http.post(self._generation + request.path, json=body, headers=headers) as answer:
                return await self._relay(answer, request, conversation)
        except aiohttp.ClientConnectorError as error:
            raise web.HTTPBadGateway(text=str(error)) from None

    async def _relay(
        self, answer: aiohttp.ClientResponse, request: web.Request, conversation: bytes
    ) -> web.StreamResponse:
        if answer.content_type != "text/event-stream":
            whole = self._keep_params(await answer.read(), conversation)
            return web.Response(body=whole, status=answer.status, content_type=answer.content_type)
        response = web.StreamResponse(headers={"Content-Type": answer.content_type})
        await response.prepare(request)
        rest = b""
        async for data in answer.content.iter_any():
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                event = line.startswith(b"data: {")
                await response.write((b"data: " + self._keep_params(line[6:], conversation) if event else line) + b"\n")
        return response

    def _keep_params(self, text: bytes, conversation: bytes) -> bytes:
        """The answer without them, since they name internal addresses."""
        if f'"{PARAMS}"'.encode() not in text:
            return text
        answer = json.loads(text)
        params = answer.pop(PARAMS, None)
        if params and conversation:
            self._held[conversation] = params
            if len(self._held) > MOST_CONVERSATIONS:
                self._held.popitem(last=False)
        return json.dumps(answer).encode()


async def health(_: web.Request) -> web.Response:
    return web.Response()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", required=True, help="the context server's URL")
    parser.add_argument("--generation", required=True, help="the generation server's URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    proxy = Proxy(arguments.context.rstrip("/"), arguments.generation.rstrip("/"))
    application = web.Application(client_max_size=MOST_BODY_BYTES)
    application.cleanup_ctx.append(proxy.connect)
    application.router.add_get("/health", health)
    for route in ("/v1/chat/completions", "/v1/completions"):
        application.router.add_post(route, proxy.handle)
    # A client that leaves then ends its request on the servers too.
    web.run_app(application, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
