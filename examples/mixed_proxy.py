"""A proxy that runs each prompt in vLLM and decodes it in SGLang or, with --bootstrap-port, the other way round.

Both servers must serve the model under one name. A request has one prompt and one sample.
"""

import argparse
import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from yarl import URL

MOST_BODY_BYTES = 256 << 20

Json = dict[str, Any]


class Proxy:
    def __init__(self, context: str, generation: str, bootstrap_port: int | None) -> None:
        self._context, self._generation, self._bootstrap_port = context, generation, bootstrap_port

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
        prompt = body.get("prompt")
        if body.get("n") not in (None, 1) or (isinstance(prompt, list) and not all(type(n) is int for n in prompt)):
            raise web.HTTPBadRequest(text="this proxy takes one prompt and one sample in a request")
        for own in ("kv_transfer_params", "custom_params"):
            body.pop(own, None)
        prefill = body | {"max_tokens": 1, "stream": False}
        for limit in ("max_completion_tokens", "stream_options"):
            prefill.pop(limit, None)
        if prefill.get("min_tokens"):
            prefill["min_tokens"] = 1
        room = {
            "bootstrap_host": urlsplit(self._context).hostname,
            "bootstrap_port": self._bootstrap_port or 1,  # With a ticket in hand, SGLang dials no bootstrap server.
            "bootstrap_room": 1 + secrets.randbits(62),
        }
        try:
            if self._bootstrap_port is None:
                return await self._from_vllm(request, prefill, body | room)
            return await self._from_sglang(request, prefill | room, body)
        except aiohttp.ClientConnectorError as error:
            raise web.HTTPBadGateway(text=str(error)) from None

    async def _from_vllm(self, request: web.Request, prefill: Json, body: Json) -> web.StreamResponse:
        """SGLang computes nothing of the prompt, so it needs the first token as well as the ticket."""
        prefill |= {"kv_transfer_params": {"do_remote_decode": True}, "return_token_ids": True}
        answer = await self._call(request, self._context + request.path, prefill)
        first_token = answer["choices"][0]["token_ids"][0]
        handover = {"kv_transfer_params": answer["kv_transfer_params"], "first_token": first_token}
        return await self._generate(request, body | {"custom_params": {"kvferry": json.dumps(handover)}})

    async def _from_sglang(self, request: web.Request, prefill: Json, body: Json) -> web.StreamResponse:
        """SGLang runs the prompt once vLLM has room for it, so both get the request at once."""
        if isinstance(body.get("prompt"), list):
            tokens = len(body["prompt"])
        else:
            tokens = (await self._call(request, f"{self._generation}/tokenize", body))["count"]
        bootstrap = URL(self._context).with_scheme("http").with_port(self._bootstrap_port).with_path("/kvferry/ticket")
        async with self._http.get(bootstrap.with_query(room=prefill["bootstrap_room"], tokens=tokens)) as ticket:
            if not ticket.ok:
                raise web.HTTPBadGateway(text=await ticket.text())
            body["kv_transfer_params"] = await ticket.json()
        running = asyncio.create_task(self._call(request, self._context + request.path, prefill))
        try:
            return await self._generate(request, body)
        finally:
            # If it failed, vLLM has acted on that by its kv_load_failure_policy.
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def _call(self, request: web.Request, url: str, body: Json) -> Any:
        async with self._http.post(url, json=body, headers=_credentials(request)) as answer:
            if not answer.ok:
                raise (web.HTTPBadRequest if answer.status < 500 else web.HTTPBadGateway)(text=await answer.text())
            return await answer.json()

    async def _generate(self, request: web.Request, body: Json) -> web.StreamResponse:
        async with self._http.post(self._generation + request.path, json=body, headers=_credentials(request)) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
            return response


def _credentials(request: web.Request) -> dict[str, str]:
    return {name: request.headers[name] for name in ("Authorization",) if name in request.headers}


async def health(_: web.Request) -> web.Response:
    return web.Response()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", required=True, help="the context server's URL")
    parser.add_argument("--generation", required=True, help="the generation server's URL")
    parser.add_argument("--bootstrap-port", type=int, help="the context server's, if that is SGLang")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    proxy = Proxy(arguments.context.rstrip("/"), arguments.generation.rstrip("/"), arguments.bootstrap_port)
    application = web.Application(client_max_size=MOST_BODY_BYTES)
    application.cleanup_ctx.append(proxy.connect)
    application.router.add_get("/health", health)
    for route in ("/v1/chat/completions", "/v1/completions"):
        application.router.add_post(route, proxy.handle)
    # A client that leaves then ends its request on the servers too.
    web.run_app(application, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
