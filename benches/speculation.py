"""Measures decode with drafts as a multiple of `--speculate off`, on edits, JSON and prose.

    python3 benches/speculation.py target/release/partita PEER [--only NAME ...] [--rounds N]

PEER is the folder that benches/llama-cpp.sh makes. Two servers take turns, one with drafts and one
without. Prints one JSON object for each benchmark and prompt. It needs Linux with two cores.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from cluster import Bench, listening, pinned, running
from report import Ratios
from serving import DIRECT
from splits import Link, pair, slowed

FILE = '''import csv


def load_orders(path):
    with open(path, newline="") as handle:
        return list(csv.DictReader(handle))


def total_price(orders, discount=0.0):
    total = 0.0
    for order in orders:
        total += float(order["price"]) * int(order["quantity"])
    return round(total * (1 - discount), 2)


def largest_order(orders):
    return max(orders, key=lambda order: int(order["quantity"]))
'''
FORM = '{"name": "", "age": 0, "city": "", "profession": "", "languages": [], "employer": {"name": "", "since": 0}}'
FACTS = "Ana Ribeiro, 34, is a civil engineer in Porto. She speaks Portuguese and French, and joined Pontes in 2019."
TOPICS = ["lighthouse", "orchard", "glacier", "market", "library", "harbour", "desert", "bakery"]
CHARACTERS = ["sailor", "doctor", "child", "painter"]


def edit(user: int) -> str:
    """Each user's file has other names, so that their rows go to other experts."""
    file = FILE.replace("order", TOPICS[user % 8]).replace("price", f"{CHARACTERS[user // 8]}_fee") if user else FILE
    return f"```python\n{file}```\nRepeat this whole file, but rename the variable `total` to `amount`. Give only code."


def form(_user: int) -> str:
    return f"{FACTS}\nFill in this JSON from the text above. Give only JSON.\n{FORM}"


def prose(user: int) -> str:
    return f"Write a long story about a {CHARACTERS[user // 8]} who visits a {TOPICS[user % 8]}."


PROMPTS = {"edit": edit, "json": form, "prose": prose}


@dataclass
class Case:
    """An empty `model` is Granite in Q8_0."""

    model: str = ""
    flags: list[str] = field(default_factory=list)
    link: Link | None = None
    users: int = 1
    tokens: int = 128
    prompts: tuple[str, ...] = tuple(PROMPTS)


SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
CASES = {
    "granite": Case(),
    "smollm2": Case(SMOL.format("360M")),
    "draft-model": Case(SMOL.format("360M"), ["--draft-model", SMOL.format("135M")]),
    "draft-model-alone": Case(SMOL.format("360M"), ["--draft-model", SMOL.format("135M"), "--speculate", "draft"]),
    "link": Case(link=Link(2, 1000), tokens=64),
    "crowd": Case(users=32, tokens=40, prompts=("edit", "prose")),
}


@dataclass
class Answer:
    text: str
    tokens: int
    first_token: float
    last_token: float


def ask(url: str, prompt: str, tokens: int) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    request = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    text, times, generated = "", [], 0
    with DIRECT.open(f"{url}/v1/chat/completions", request) as response:
        for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            generated = chunk["usage"]["completion_tokens"] if chunk["usage"] else generated
            for choice in chunk["choices"]:
                text += choice["delta"].get("content") or ""
                times += [time.perf_counter()] if text or choice["finish_reason"] else []
    return Answer(text, generated, times[0], times[-1])


def ask_all(url: str, prompts: list[str], tokens: int) -> list[Answer]:
    with ThreadPoolExecutor(len(prompts)) as users:
        return list(users.map(lambda prompt: ask(url, prompt, tokens), prompts))


def speed(answers: list[Answer]) -> float:
    seconds = max(it.last_token for it in answers) - min(it.first_token for it in answers)
    return sum(it.tokens - 1 for it in answers) / seconds


def counter(url: str, name: str) -> int:
    with DIRECT.open(f"{url}/metrics") as response:
        return int(re.findall(rf"^partita_{name}_total (\d+)", response.read().decode(), re.MULTILINE)[0])


@contextmanager
def serving(bench: Bench, peer: Path, link: Link | None, flags: list[str]) -> Iterator[str]:
    """Over a `link`, the coordinator and a rank have one core and half of the experts each."""
    words = ["serve", "--listen", "127.0.0.1:0", "--device", "cpu", *flags]
    with ExitStack() as stack:
        command = [bench.binary, *words, "--model", bench.model]
        if link:
            first, second = pinned()
            address = stack.enter_context(slowed(peer, stack.enter_context(listening(bench, second, "4GiB")), link))
            command = [*first, *bench.command(pair(address, "split = 'experts'\n", "share = 1\n"), *words)]
        server = stack.enter_context(running(command))
        assert server.stdout
        yield server.stdout.readline().decode().split()[-1]


def measure(bench: Bench, peer: Path, case: Case, rounds: int) -> Iterator[dict[str, object]]:
    with (
        serving(bench, peer, case.link, ["--speculate", "off"]) as plain,
        serving(bench, peer, case.link, case.flags) as drafting,
    ):
        for name in case.prompts:
            prompts = [PROMPTS[name](user) for user in range(case.users)]
            for url in (plain, drafting):
                ask_all(url, prompts, 1)  # so that every round finds its prompts in the cache
            before = {it: counter(drafting, it) for it in ("drafted_tokens", "accepted_tokens")}
            runs = [[ask_all(url, prompts, case.tokens) for url in (plain, drafting)] for _ in range(rounds)]
            if case.users == 1 and len({answers[0].text for run in runs for answers in run}) > 1:
                raise RuntimeError(f"drafts have changed an answer: {runs}")
            without, with_drafts = ([speed(answers) for answers in side] for side in zip(*runs, strict=True))
            yield {
                "prompt": name,
                "tokens": sum(it.tokens for it in runs[0][1]),
                "off": [round(it, 1) for it in without],
                "ratio": str(Ratios.of(with_drafts, without)),
                **{it: (counter(drafting, it) - count) // rounds for it, count in before.items()},
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peer = arguments.peer.resolve()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            model = CASES[name].model or str(peer / "granite-Q8_0.gguf")
            bench = Bench(str(arguments.binary.resolve()), model, Path(folder))
            for figures in measure(bench, peer, CASES[name], arguments.rounds):
                print(json.dumps({"benchmark": name, **figures}, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
