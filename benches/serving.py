"""Measures serving: many sequences beside llama.cpp, a chat's second turn, and the cost of HTTP.

    python benches/serving.py target/release/partita /path/to/llama.cpp
    python benches/serving.py target/release/partita --only http --model /path/to/model.gguf

The folder holds bin/llama-batched-bench and the model's GGUF file. Run nothing else meanwhile.
"""

import argparse
import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

SEQUENCES = 16
NEW_TOKENS = 64
STREAMS, STREAM_TOKENS = 64, 256
CHAT_TOKENS = 2000
SENTENCE = "The quick brown fox jumps over the lazy dog. "
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# In an event of any of the APIs.
SOME_TEXT = re.compile(rb'"(text|content|reasoning_content|thinking|delta)":"[^"]')
CUT_SHORT = re.compile(rb'reason":"(length|max_tokens|max_output_tokens)"')


@dataclass
class Setup:
    partita: Path
    llama_cpp: Path
    model: Path
    threads: int
    device: str
    repeat: int

    def command(self, *words: object) -> list[str]:
        load = ("--model", self.model, "--threads", self.threads, "--device", self.device)
        return [str(word) for word in (self.partita, *words, *load)]


@dataclass
class Streamed:
    first_token: float
    last_token: float
    text: str
    usage: dict[str, Any]


def bench(setup: Setup, sequences: int, tokens: int = NEW_TOKENS) -> float:
    sizes = ("--prompt-tokens", 0, "--new-tokens", tokens, "--sequences", sequences)
    command = setup.command("bench", "--json", "--repeat", 1, *sizes)
    return float(json.loads(subprocess.check_output(command))["decode_tokens_per_second"])


def batched_bench(setup: Setup) -> float:
    words = (
        *(setup.llama_cpp / "bin/llama-batched-bench", "-m", setup.model, "-c", 4096),
        *("-t", setup.threads, "-tb", setup.threads, "--output-format", "jsonl"),
        *("-npp", 1, "-ntg", NEW_TOKENS, "-npl", SEQUENCES),
    )
    run = subprocess.run([str(word) for word in words], capture_output=True, text=True, check=True)
    (line,) = (line for line in (run.stdout + run.stderr).splitlines() if "speed_tg" in line)
    return float(json.loads(line[line.index("{") :])["speed_tg"])


@contextmanager
def serving(setup: Setup, *flags: object) -> Iterator[str]:
    """The address of a server that is warmed up."""
    command = setup.command("serve", "--listen", "127.0.0.1:0", *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().split()[-1]
            stream(f"{url}/v1/completions", prompt="Hello", max_tokens=8)
            yield url
        finally:
            server.terminate()


def stream(url: str, **body: object) -> Streamed:
    body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    request = json.dumps(body | {"temperature": 0}).encode()
    times, text = [], ""
    usage: dict[str, Any] = {}
    start = time.perf_counter()
    with DIRECT.open(url, request) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            usage = chunk["usage"] or usage
            for choice in chunk["choices"]:
                piece = choice.get("text") or choice.get("delta", {}).get("content", "")
                if piece or choice["finish_reason"]:
                    times.append(time.perf_counter() - start)
                    text += piece
    return Streamed(times[0], times[-1], text, usage)


def many_sequences(setup: Setup) -> str:
    runs = [(bench(setup, SEQUENCES), batched_bench(setup)) for _ in range(setup.repeat)]
    ours, theirs = (median(side) for side in zip(*runs, strict=True))
    return (
        f"{SEQUENCES} sequences: {ours:.1f} tokens/s, llama-batched-bench {theirs:.1f}: "
        f"{ours / theirs:.2f} times (goal: 1.5 or more)"
    )


def second_turn(setup: Setup) -> str:
    def user(text: str) -> dict[str, str]:
        return {"role": "user", "content": text}

    with serving(setup) as url:
        url += "/v1/chat/completions"
        one, two = (
            stream(url, messages=[user(SENTENCE * count)], max_tokens=1).usage["prompt_tokens"] for count in (1, 2)
        )
        messages = [user("Sum this up. " + SENTENCE * (1 + (CHAT_TOKENS - one) // (two - one)))]
        first = stream(url, messages=messages, max_tokens=16)
        messages += [{"role": "assistant", "content": first.text}, user("Shorter, please.")]
        second = stream(url, messages=messages, max_tokens=16)
    return (
        f"a chat of {first.usage['prompt_tokens']} tokens: first turn {first.first_token:.2f} s, "
        f"second {second.first_token:.2f} s: "
        f"{second.first_token / first.first_token:.3f} of it (goal: under 0.1)"
    )


def decode_speed(url: str, body: dict[str, object]) -> float:
    """Tokens per second from a stream's first token to its end, as any API's client sees them."""
    body = body | {"stream": True, "ignore_eos": True, "temperature": 0}
    with DIRECT.open(url, json.dumps(body).encode()) as response:
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    if not any(CUT_SHORT.search(line) for _, line in events):
        raise RuntimeError(f"{url} did not give {NEW_TOKENS} tokens: {events[-1][1].decode()}")
    first = next(at for at, line in events if SOME_TEXT.search(line))
    return (NEW_TOKENS - 1) / (events[-1][0] - first)


def through_http(setup: Setup) -> str:
    story = "Tell a long story."
    chat: dict[str, object] = {"messages": [{"role": "user", "content": story}], "max_tokens": NEW_TOKENS}
    bodies: dict[str, dict[str, object]] = {
        "/v1/completions": {"prompt": "Once", "max_tokens": NEW_TOKENS},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": story, "max_output_tokens": NEW_TOKENS},
    }
    served: dict[str, list[float]] = {path: [] for path in bodies}
    benched = []
    for _ in range(setup.repeat):
        benched.append(bench(setup, 1))
        with serving(setup) as url:
            for path, body in bodies.items():
                served[path].append(decode_speed(url + path, body))
    direct = median(benched)
    lines = [f"  {path}: {median(runs):.1f} tokens/s, {median(runs) / direct:.1%}" for path, runs in served.items()]
    return "\n".join([f"one stream: partita bench {direct:.1f} tokens/s (goal for each API: 95% or more)", *lines])


def many_streams(setup: Setup) -> str:
    """Tokens are sampled, as users' are, which also keeps the streams on different experts."""

    def ask(url: str, user: int) -> None:
        body = {"prompt": str(user), "max_tokens": STREAM_TOKENS, "stream": True, "ignore_eos": True, "seed": user}
        with DIRECT.open(f"{url}/v1/completions", json.dumps(body | {"top_k": 40}).encode()) as response:
            if not CUT_SHORT.search(response.read()):
                raise RuntimeError(f"stream {user} did not give {STREAM_TOKENS} tokens")

    direct, speeds = bench(setup, STREAMS, STREAM_TOKENS), []
    with serving(setup, "--max-sequences", STREAMS) as url, ThreadPoolExecutor(STREAMS) as users:
        for _ in range(1 + setup.repeat):
            start = time.perf_counter()
            list(users.map(partial(ask, url), range(STREAMS)))
            speeds.append(STREAMS * STREAM_TOKENS / (time.perf_counter() - start))
    served = median(speeds[1:])
    return f"{STREAMS} streams: {served:.0f} tokens/s, {served / direct:.1%} of partita bench (goal: 90% or more)"


def main() -> None:
    measures = {"sequences": many_sequences, "turns": second_turn, "http": through_http, "streams": many_streams}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("partita", type=Path)
    parser.add_argument("llama_cpp", type=Path, nargs="?", default=Path(), help="only `sequences` needs it")
    parser.add_argument("--model", default="granite-Q8_0.gguf", help="a file in that folder, or a whole path")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--only", choices=measures)
    given = parser.parse_args()
    model = given.llama_cpp / given.model
    setup = Setup(given.partita.resolve(), given.llama_cpp, model, given.threads, given.device, given.repeat)
    for name, measure in measures.items():
        if given.only in (None, name):
            print(measure(setup), flush=True)


if __name__ == "__main__":
    main()
