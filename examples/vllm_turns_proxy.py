"""A proxy for one context and one generation vLLM server, which carries each turn's cache to the next.

Start both servers with `bidirectional_kv_xfer`, and give the requests of one chat the same `conversation_id`.
vllm-router drops the parameters that this needs.
"""

import argparse
import hashlib
import json
from collections import OrderedDict

import aiohttp
from aiohttp import web
from proxy_server import Json, ProxyServer, command_line, credentials

PARAMS = "kv_transfer_params"
MOST_CONVERSATIONS = 4096


class TurnsProxy(ProxyServer):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        self._held: OrderedDict[bytes, Json] = OrderedDict()

    async def complete(self, request: web.Request, body: Json) -> web.StreamResponse:
        headers = credentials(request)
        name = body.pop("conversation_id", None)
        conversation = b"" if name is None else hashlib.sha256(json.dumps([name, headers]).encode()).digest()

        prefill = body | {"max_tokens": 1, "stream": False}
        for limit in ("max_completion_tokens", "min_tokens", "stream_options"):
            prefill.pop(limit, None)
        # What the generation side answered last time goes to the context side as it is. It serves one request.
        prefill[PARAMS] = self._held.pop(conversation, None) or {"do_remote_decode": True}
        async with self.http.post(self.context + request.path, json=prefill, headers=headers) as answer:
            if not answer.ok:
                return await self._relay(answer, request, b"")
            body[PARAMS] = (await answer.json()).get(PARAMS)
        async with self.http.post(self.generation + request.path, json=body, headers=headers) as answer:
            return await self._relay(answer, request, conversation)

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


if __name__ == "__main__":
    TurnsProxy(command_line(__doc__).parse_args()).run()
