"""A chat through examples/vllm_turns_proxy.py, whose context side fetches each turn from the generation side."""

from pathlib import Path

import pytest

from cluster import Pair, assert_same
from engines import client
from engines.models import words
from engines.servers import Server, free_port

PROXY = Path(__file__).parents[2] / "examples" / "vllm_turns_proxy.py"
QUESTION_TOKENS, ANSWER_TOKENS = 50, 100

# The template puts two tokens around each message, and opens each answer with the first of them.
TEMPLATE = "{% for message in messages %}t3 {{ message['content'] }} t4 {% endfor %}t3"


@pytest.fixture(scope="module")
def chat_pair(cluster):
    options = {"bidirectional_kv_xfer": True, "flags": ["--chat-template", TEMPLATE]}
    with (
        cluster.serve("turns-context", "kv_producer", **options) as context,
        cluster.serve("turns-generation", "kv_consumer", **options) as generation,
    ):
        context.wait_until_ready()
        generation.wait_until_ready()
        command = [PROXY, "--context", context.url, "--generation", generation.url]
        with Server(command, free_port(), cluster.folder / "turns-proxy.log", {}) as proxy:
            proxy.wait_until_ready()
            yield Pair(context, generation, proxy)


def say(pair, messages, conversation, **options):
    """Adds a question and its answer, which must be one server's. Returns the tokens that the context side computed."""

    def computed():
        return pair.context.metric("prompt_tokens_by_source_total", source="local_compute")

    messages.append({"role": "user", "content": words(QUESTION_TOKENS, (conversation, len(messages)))})
    body = {"messages": messages, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "logprobs": True, **options}
    before = computed()
    answer = pair.ask(**body, conversation_id=conversation)
    tokens = computed() - before
    assert answer.transfer_params is None
    # Asked directly and under a new salt, a server does all the work.
    alone = client.ask(pair.context, **body | {"cache_salt": f"alone {conversation} {len(messages)}"})
    assert_same([answer], [alone])
    assert pair.counters()["failures"] == 0
    messages.append({"role": "assistant", "content": answer.choices[0].text})
    return tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_context_side_computes_only_each_turns_new_tokens(chat_pair, stream):
    messages = []
    computed = [say(chat_pair, messages, f"stream={stream}", stream=stream) for _ in range(3)]
    question = QUESTION_TOKENS + 3
    # The answer's last token has no cache anywhere, and the template closes the answer with another.
    assert computed == [question, question + 2, question + 2]


def test_an_answer_that_is_written_anew_is_reused_up_to_the_change(chat_pair):
    messages = []
    say(chat_pair, messages, "edited")
    answer = messages[-1]["content"].split()
    answer[80] = "t7" if answer[80] != "t7" else "t8"
    messages[-1]["content"] = " ".join(answer)
    least = QUESTION_TOKENS + 4 + ANSWER_TOKENS - 80
    assert least <= say(chat_pair, messages, "edited") <= least + ANSWER_TOKENS / 8


def test_another_salt_reuses_nothing(chat_pair):
    messages = []
    say(chat_pair, messages, "salted", cache_salt="one")
    assert say(chat_pair, messages, "salted", cache_salt="two") == 2 * QUESTION_TOKENS + ANSWER_TOKENS + 7
