#!/usr/bin/env python3
"""Runs a chat model's prompt in one process and decodes in another, sending each layer's cache as it is computed."""

import argparse
import multiprocessing
import struct
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvferry
from kvferry.transformers import Adapter, cache_argument, cache_spec

# The first token, and when the context process finished computing it. Both processes are on one host, with one clock.
PAYLOAD = struct.Struct("<id")


def start(arguments: argparse.Namespace, tokens: int) -> tuple[Any, Adapter, kvferry.Transceiver]:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device).eval()
    manager = kvferry.KvCacheManager(cache_spec(model), memory=arguments.device, tokens=tokens + 64)
    transceiver = kvferry.Transceiver(manager.layout, path=arguments.path, timeout="5min", lease="5min")
    return model, Adapter(model, manager, transceiver), transceiver


def next_token(model: Any, tokens: list[int], cache: Any) -> int:
    inputs = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        logits = model(inputs, use_cache=True, logits_to_keep=1, **{cache_argument(model): cache}).logits
    return int(logits[0, -1].argmax())


def context(arguments: argparse.Namespace, prompt: list[int], pipe: Connection) -> None:
    model, adapter, transceiver = start(arguments, len(prompt))
    with transceiver:
        pipe.send_bytes(str(transceiver.descriptor).encode())
        transfer_id = pipe.recv_bytes().decode()
        with adapter.stream(transfer_id, prompt) as cache:
            token = next_token(model, prompt[cache.get_seq_length() :], cache)
            cache.payload = PAYLOAD.pack(token, time.monotonic())
        cache.transfer.wait().check()


def generation(arguments: argparse.Namespace, tokenizer: Any, prompt: list[int], pipe: Connection) -> None:
    model, adapter, transceiver = start(arguments, len(prompt))
    with transceiver:
        # The ticket is made here, before the offer exists, so that the fetch is waiting when the first layer is done.
        descriptor = kvferry.Descriptor.parse(pipe.recv_bytes().decode())
        transceiver.probe(descriptor.address)
        ticket = kvferry.Ticket(kvferry.new_transfer_id(), len(prompt), [descriptor])
        began = time.monotonic()
        pipe.send_bytes(ticket.id.encode())
        cache, outcome = adapter.fetch(ticket, prompt)
        arrived = time.monotonic()

    token, computed = PAYLOAD.unpack(outcome.payload)
    answer = [token]
    while len(answer) < arguments.max_tokens and answer[-1] != tokenizer.eos_token_id:
        answer.append(next_token(model, answer[-1:], cache))

    first_token, exposed = arrived - began, arrived - computed
    print(f"\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    print(f"Cache:               {len(prompt)} tokens, {outcome.bytes / 1e6:.1f} MB")
    print(f"Route:               {outcome.route.path} ({outcome.route.link})")
    print(f"Time to first token: {first_token * 1e3:.1f} ms")
    print(f"Transfer's share:    {exposed * 1e3:.1f} ms ({exposed / first_token:.1%}) after the prompt was computed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Explain in two sentences why the sky is blue.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--path", default="auto", choices=["auto", "direct", "tcp", "ucx", "ucx-tcp"])
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        prompt = tokenizer.encode(arguments.prompt)

    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=context, args=(arguments, prompt, theirs), daemon=True)
    process.start()
    theirs.close()
    generation(arguments, tokenizer, prompt, ours)
    process.join()
    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
