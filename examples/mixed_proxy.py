"""A proxy that runs each prompt in vLLM and decodes it in SGLang or, with --bootstrap-port, the other way round.

Both servers must serve the model under one name. A request has one prompt and one sample.
"""

import asyncio
import json
import secrets
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web
from proxy_server import Json, ProxyServer, command_line, credentials
from yarl import URL


class MixedProxy(ProxyServer):
    async def complete(self, request: web.Request, body: Json) -> web.StreamResponse:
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
        port = self.arguments.bootstrap_port
        room = {
            "bootstrap_host": urlsplit(self.context).hostname,
            "bootstrap_port": port or 1,  # With a ticket in hand, SGLang dials no bootstrap server.
            "bootstrap_room": 1 + secrets.randbits(62),
        }
        if port is None:
            return await self._from_vllm(request, prefill, body | room)
        return await self._from_sglang(request, prefill | room, body, port)

    async def _from_vllm(self, request: web.Request, prefill: Json, body: Json) -> web.StreamResponse:
        """SGLang computes nothing of the prompt, so it needs the first token as well as the ticket."""
        prefill |= {"kv_transfer_params": {"do_remote_decode": True}, "return_token_ids": True}
        answer = await self._call(request, self.context + request.path, prefill)
        first_token = answer["choices"][0]["token_ids"][0]
        handover = {"kv_transfer_params": answer["kv_transfer_params"], "first_token": first_token}
        return await self._generate(request, body | {"custom_params": {"kvferry": json.dumps(handover)}})

    async def _from_sglang(self, request: web.Request, prefill: Json, body: Json, port: int) -> web.StreamResponse:
        """SGLang runs the prompt once vLLM has room for it, so both get the request at once."""
        if isinstance(body.get("prompt"), list):
            tokens = len(body["prompt"])
        else:
            tokens = (await self._call(request, f"{self.generation}/tokenize", body))["count"]
        bootstrap = URL(self.context).with_scheme("http").with_port(port).with_path("/kvferry/ticket")
        async with self.http.get(bootstrap.with_query(room=prefill["bootstrap_room"], tokens=tokens)) as ticket:
            if not ticket.ok:
                raise web.HTTPBadGateway(text=await ticket.text())
            body["kv_transfer_params"] = await ticket.json()
        running = asyncio.create_task(self._call(request, self.context + request.path, prefill))
        try:
            return await self._generate(request, body)
        finally:
            # If it failed, vLLM has acted on that by its kv_load_failure_policy.
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def _call(self, request: web.Request, url: str, body: Json) -> Any:
        async with self.http.post(url, json=body, headers=credentials(request)) as answer:
            if not answer.ok:
                raise (web.HTTPBadRequest if answer.status < 500 else web.HTTPBadGateway)(text=await answer.text())
            return await answer.json()

    async def _generate(self, request: web.Request, body: Json) -> web.StreamResponse:
        async with self.http.post(self.generation + request.path, json=body, headers=credentials(request)) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
            return response


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--bootstrap-port", type=int, help="the context server's, if that is SGLang")
    MixedProxy(parser.parse_args()).run()
