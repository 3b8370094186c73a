#!/usr/bin/env python3
"""Measure Partita beside llama.cpp and ik_llama.cpp, in turns, on the same model, and print Markdown tables.

With --write, the tables and the chart go into docs/ too.

Usage: benches/peers.py PEER [SECTION ...], where PEER is the folder that benches/llama-cpp.sh made.
Build first with `cargo build --release --workspace`, and run nothing else meanwhile.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

from report import DOCS, Ratios, chart, publish, table

RELEASE = Path(__file__).resolve().parent.parent / "target" / "release"
# What one decoded token reads, in MB. Of Granite's BF16, 253 MB are the coordinator's.
MEGABYTES_PER_TOKEN = {"BF16": 859, "Q8_0": 458, "Q4_0": 257, "Q4_K_M": 272}
COORDINATOR_MEGABYTES = 253
# Twelve layers of 10.6 MB attention, 1 MB router and 21.2 MB experts, and the 175 MB head.
QWEN_MEGABYTES_PER_TOKEN = 570
# The arithmetic of one prefilled token.
GRANITE_GFLOP, QWEN_GFLOP = 0.76, 1.37
CHECKPOINT_BYTES = 2_669_283_096
LONG = 5120
# What Granite Q4_K_M reads for a token after so many, with its KV cache.
LONG_MEGABYTES_PER_TOKEN = 525
# The files of benches/synthetic_gguf.py that docs/performance.md names.
RECENT = {
    "Qwen3.5-35B-A3B Q4_K, 8 layers": "qwen3.5-8.gguf",
    "Gemma 4 26B-A4B Q4_K, 6 layers": "gemma4-6.gguf",
    "GLM-4.7-Flash Q4_K, 6 layers": "glm-6.gguf",
}
LARGE = {"Qwen3.8-Flash-Next Q4_K, 4 layers": "flash-next-4.gguf", "GLM-5.3-Flash Q4_K, 5 layers": "glm5-5.gguf"}
LOW_BIT = {f"Qwen3-30B-A3B, {kind} experts, 6 layers": f"qwen3-6-{kind}.gguf" for kind in ["IQ3_S", "IQ2_XXS"]}


@dataclass(frozen=True)
class Speed:
    prefill: float
    decode: float


def best(speeds: list[Speed]) -> Speed:
    """A peer may use other settings for prompts than for answers."""
    return Speed(max(prefills(speeds)), max(decodes(speeds)))


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def rates(speeds: list[Speed]) -> str:
    prefill, decode = statistics.median(prefills(speeds)), statistics.median(decodes(speeds))
    return f"{prefill:.0f} / {decode:.1f}"


def prefills(speeds: list[Speed]) -> list[float]:
    return [speed.prefill for speed in speeds]


def decodes(speeds: list[Speed]) -> list[float]:
    return [speed.decode for speed in speeds]


def faster(ours: list[Speed], theirs: list[Speed]) -> tuple[Ratios, Ratios]:
    return Ratios.of(prefills(ours), prefills(theirs)), Ratios.of(decodes(ours), decodes(theirs))


@dataclass(frozen=True)
class Limits:
    """Megabytes a second that one thread reads and that two do, and the f32 GFLOP/s of two."""

    one_thread: float
    two_threads: float
    arithmetic: float

    @classmethod
    def measure(cls) -> "Limits":
        limits = json.loads(output(RELEASE / "cpu_limits", 2))
        reading = limits["read_gb_per_second"]
        return cls(1000 * reading["one"], 1000 * reading["all"], limits["f32_gflop_per_second"]["all"])

    def __str__(self) -> str:
        reading = f"{self.one_thread / 1e3:.1f} GB/s on one thread and {self.two_threads / 1e3:.1f} on two"
        return f"Memory is read at {reading}; two threads peak at {self.arithmetic:.0f} GFLOP/s in f32."


def two_rank_limit() -> Speed:
    limits, experts = Limits.measure(), MEGABYTES_PER_TOKEN["BF16"] - COORDINATOR_MEGABYTES
    return Speed(0.0, 1 / (COORDINATOR_MEGABYTES / limits.one_thread + experts / limits.two_threads))


def processor() -> str:
    return str(json.loads(output(RELEASE / "partita", "devices", "--json"))["devices"][0]["features"][0])


@contextlib.contextmanager
def rpc_worker(peer: Path, core: int) -> Iterator[str]:
    """One of llama.cpp's RPC workers, with one thread, pinned to a core."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = ["taskset", "-c", core, peer / "bin/ggml-rpc-server", "-t", 1, "-p", port]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, server)), stdout=quiet, stderr=quiet) as worker:
        try:
            time.sleep(0.5)
            yield f"127.0.0.1:{port}"
        finally:
            worker.kill()


@dataclass(frozen=True)
class Comparison:
    peer: Path
    ik_bench: Path | None
    rounds: int
    write: bool

    def granite(self, kind: str) -> Path:
        return self.peer / f"granite-{kind}.gguf"

    def models(self) -> dict[str, Path]:
        models = {f"Granite {kind}": self.granite(kind) for kind in MEGABYTES_PER_TOKEN}
        return models | self.synthetic({"Qwen3-30B-A3B Q4_K, 12 layers": "qwen3-12.gguf"})

    def synthetic(self, files: dict[str, str]) -> dict[str, Path]:
        """Those of `files` that were made."""
        return {name: self.peer / file for name, file in files.items() if (self.peer / file).exists()}

    def partita(self, model: Path, *flags: object, threads: int = 2) -> Speed:
        command = [RELEASE / "partita", "bench", "--json", "--device", "cpu"]
        command += [] if "--repeat" in flags else ["--repeat", 1]
        result = json.loads(output(*command, "--model", model, "--threads", threads, *flags))
        return Speed(result["prefill_tokens_per_second"], result["decode_tokens_per_second"])

    def llama(self, model: Path, *flags: object, program: Path | None = None) -> Speed:
        command = [program or self.peer / "bin/llama-bench", "-o", "json", "-r", 1, "-t", 2, "-m", model]
        printed = output(*command, *flags)
        # ik_llama.cpp prints its notes among the JSON.
        generated, speeds = (re.findall(rf'"{key}": ([\d.]+)', printed) for key in ["n_gen", "avg_ts"])
        runs = zip(map(int, generated), map(float, speeds), strict=True)
        return best([Speed(0.0, speed) if tokens else Speed(speed, 0.0) for tokens, speed in runs])

    def llama_short(self, model: Path) -> Speed:
        return self.llama(model, "-p", 512, "-n", 64, "-fa", "0,1")

    def ik_short(self, model: Path) -> Speed:
        flags = ["-p", 512, "-n", 64, "-rtr", 1]
        settings = [["-fa", 0], ["-fa", 1], ["-fa", 1, "-muge", 1, "-mqkv", 1]]
        return best([self.llama(model, *flags, *more, program=self.ik_bench) for more in settings])

    def llama_long(self, model: Path) -> Speed:
        """llama-batched-bench times a prompt and the answer after it in one pass."""

        def run(flash_attention: str) -> Speed:
            command = [self.peer / "bin/llama-batched-bench", "-m", model, "-t", 2, "-tb", 2, "-fa", flash_attention]
            sizes = ["-c", LONG + 256, "-npp", LONG, "-ntg", 64, "-npl", 1, "--output-format", "jsonl"]
            done = subprocess.run(list(map(str, command + sizes)), check=True, capture_output=True, text=True)
            (line,) = (line for line in (done.stdout + done.stderr).splitlines() if "speed_tg" in line)
            result = json.loads(line[line.index("{") :])
            return Speed(result["speed_pp"], result["speed_tg"])

        return best([run("off"), run("on")])

    def partita_long(self, model: Path) -> Speed:
        return self.partita(model, "--prompt-tokens", LONG, "--depth", LONG)

    def llama_on_two_workers(self, model: Path) -> Speed:
        first, second = sorted(os.sched_getaffinity(0))[:2]
        with rpc_worker(self.peer, first) as one, rpc_worker(self.peer, second) as two:
            split = ["--rpc", f"{one},{two}", "-sm", "tensor", "-fa", 1, "-ngl", 99]
            return self.llama(model, "-p", 0, "-n", 64, *split)

    def in_turns(self, *runs: Callable[[], Speed]) -> list[list[Speed]]:
        rounds = [[run() for run in runs] for _ in range(self.rounds)]
        return [list(speeds) for speeds in zip(*rounds, strict=True)]

    def one_rank(self) -> str:
        peers = {"llama.cpp": self.llama_short} | ({"ik_llama.cpp": self.ik_short} if self.ik_bench else {})
        speeds, leads, all_limits = [], [], []
        bars: dict[str, dict[str, tuple[Ratios, Ratios]]] = {peer: {} for peer in peers}
        for name, model in self.models().items():
            rounds, limits = [], []
            for _ in range(self.rounds):
                rounds.append([run(model) for run in [*peers.values(), self.partita]])
                limits.append(Limits.measure())
            all_limits += limits
            *others, ours = map(list, zip(*rounds, strict=True))
            read = MEGABYTES_PER_TOKEN.get(name.removeprefix("Granite "), QWEN_MEGABYTES_PER_TOKEN)
            computed = GRANITE_GFLOP if name.startswith("Granite") else QWEN_GFLOP
            of_peak = Ratios.of(prefills(ours), [limit.arithmetic / computed for limit in limits])
            of_limit = Ratios.of(decodes(ours), [limit.two_threads / read for limit in limits])
            for peer, theirs in zip(peers, others, strict=True):
                bars[peer][name] = faster(ours, theirs)
            speeds.append([name, rates(ours), *map(rates, others), of_peak, of_limit])
            leads.append([name, *(ratios for peer in peers for ratios in bars[peer][name])])
        if self.write:
            (DOCS / "speed.svg").write_text(chart(f"Times each peer's speed, on two cores of one {processor()}", bars))
        typical = Limits(*map(statistics.median, zip(*map(astuple, all_limits), strict=True)))
        tables = [
            table(["Two threads", "Partita", *peers, "Prefill of f32 peak", "Decode of memory limit"], speeds),
            table(["Ratios", *(f"{kind}, of {peer}" for peer in peers for kind in ["Prefill", "Decode"])], leads),
        ]
        return "\n\n".join([*tables, str(typical)])

    def ranks(self) -> str:
        bf16, q4, no_prefill = self.granite("BF16"), self.granite("Q4_K_M"), ("--prompt-tokens", 0)
        one, single, two, limit, uneven, three, rpc, q4_two, q4_rpc = self.in_turns(
            partial(self.partita, bf16, *no_prefill),
            partial(self.partita, bf16, "--new-tokens", 0, threads=1),
            partial(self.partita, bf16, "--ranks", 2, *no_prefill),
            two_rank_limit,
            partial(self.partita, bf16, "--shares", "0.33,0.67", "--new-tokens", 0),
            partial(self.partita, bf16, "--ranks", 3, *no_prefill),
            partial(self.llama_on_two_workers, bf16),
            partial(self.partita, q4, "--ranks", 2, *no_prefill),
            partial(self.llama_on_two_workers, q4),
        )
        rows = [
            [name, f"{statistics.median(ours):.1f}", other, f"{statistics.median(theirs):.1f}", Ratios.of(ours, theirs)]
            for name, ours, other, theirs in [
                ("Two, BF16 decode", decodes(two), "the two-rank limit", decodes(limit)),
                ("Two, BF16 decode", decodes(two), "llama.cpp on two RPC workers", decodes(rpc)),
                ("Two, Q4_K_M decode", decodes(q4_two), "llama.cpp on two RPC workers", decodes(q4_rpc)),
                ("Three, BF16 decode", decodes(three), "one rank of two threads", decodes(one)),
                ("Two, BF16 prefill, shares 33:67", prefills(uneven), "one rank of one thread", prefills(single)),
            ]
        ]
        return table(["Ranks of one thread", "Tokens/s", "Compared with", "Tokens/s", "Ratio"], rows)

    def exchange(self) -> str:
        """A model of many layers and next to no weights, decoded beside its rank and then through it."""
        layers, sizes = 63, {"hidden_size": 1024, "intermediate_size": 32, "head_dim": 32, "vocab_size": 32}
        config = {"model_type": "llama", "num_hidden_layers": layers, "num_attention_heads": 1, **sizes}
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(config))
            decode = partial(self.partita, Path(folder), "--random-weights", "--prompt-tokens", 0, "--repeat", 9)
            near, far = self.in_turns(partial(decode, threads=1), partial(decode, "--shares", "0,1"))
        added = sorted(1e6 * (1 / b - 1 / a) / (layers + 1) for a, b in zip(decodes(near), decodes(far), strict=True))
        spread = f"({added[0]:.0f}–{added[-1]:.0f})"
        floors = [json.loads(output(RELEASE / "round_trip")) for _ in range(self.rounds)]
        udp, link = (statistics.median(it[f"{kind}_microseconds"] for it in floors) for kind in ["udp", "link"])
        return (
            f"An exchange of one row of 1,024 values adds **{statistics.median(added):.0f} µs** {spread}.\n"
            f"That row alone goes there and back in {link:.0f} µs over QUIC, and in {udp:.0f} µs over bare UDP."
        )

    def beside(self, title: str, models: dict[str, Path], *programs: Callable[[Path], Speed]) -> str:
        rows = []
        for name, model in models.items():
            ours, theirs = self.in_turns(*(partial(program, model) for program in programs))
            rows.append([name, rates(ours), rates(theirs), *faster(ours, theirs)])
        return table([title, "Partita", "llama.cpp", "Prefill ratio", "Decode ratio"], rows)

    def long(self) -> str:
        models = {"Granite Q4_K_M": self.granite("Q4_K_M")} | self.synthetic(RECENT)
        return self.beside("5,120 tokens, then decode", models, self.partita_long, self.llama_long)

    def deep(self) -> str:
        ours, limit = self.in_turns(
            partial(self.partita, self.granite("Q4_K_M"), "--prompt-tokens", 0, "--depth", LONG),
            lambda: Speed(0.0, Limits.measure().two_threads / LONG_MEGABYTES_PER_TOKEN),
        )
        share = Ratios.of(decodes(ours), decodes(limit))
        return f"After 5,120 tokens, Granite Q4_K_M decodes at {share} of the memory limit, its KV cache counted."

    def large(self) -> str:
        return self.beside("Random weights", self.synthetic(LARGE), self.partita, self.llama_short)

    def recent(self) -> str:
        return self.beside("Random weights", self.synthetic(RECENT | LOW_BIT), self.partita, self.llama_short)

    def start(self) -> str:
        cases: list[tuple[str, list[str], int]] = [
            (f"Granite safetensors, --ranks {ranks}", ["--ranks", str(ranks)], CHECKPOINT_BYTES) for ranks in [1, 3, 7]
        ]
        q4 = self.granite("Q4_K_M")
        cases.append(("Granite Q4_K_M", ["--model", str(q4)], q4.stat().st_size))
        rows = []
        for name, flags, size in cases:
            first_token(flags)  # warms the file cache
            runs = [first_token(flags) for _ in range(self.rounds)]
            seconds, peak = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
            rows.append([name, f"{seconds:.1f} s", f"{peak / 1e6:,.0f} MB", f"{peak / size:.2f}"])
        return table(["Start", "First token", "Peak memory", "Times the checkpoint"], rows)


def first_token(flags: list[str]) -> tuple[float, int]:
    """Seconds from starting to the first byte of an answer, and the peak of resident bytes."""
    command = [str(RELEASE / "partita"), "run", "--prompt", "Why is the sky blue?", "--max-tokens", "8"]
    start = time.perf_counter()
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as run:
        assert run.stdout and run.stdout.read(1), "no answer"
        seconds = time.perf_counter() - start
        run.stdout.read()
        return seconds, os.wait4(run.pid, 0)[2].ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("sections", nargs="*", help="as the marks in docs/performance.md name them; by default all")
    parser.add_argument("--ik", type=Path, metavar="LLAMA_BENCH", help="ik_llama.cpp's llama-bench, built natively")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    arguments = parser.parse_args()
    comparison = Comparison(arguments.peer, arguments.ik, arguments.rounds, arguments.write)
    sections = {
        "one-rank": comparison.one_rank,
        "ranks": comparison.ranks,
        "exchange": comparison.exchange,
        "long": comparison.long,
        "deep": comparison.deep,
        "recent": comparison.recent,
        "large": comparison.large,
        "start": comparison.start,
    }
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()}")
    for name in arguments.sections or sections:
        text = sections[name]()
        print(f"{text}\n", flush=True)
        if arguments.write:
            publish(name, text)


if __name__ == "__main__":
    main()
