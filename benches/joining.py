"""Measures machines that join and leave during an answer, a second start, and what an open page costs.

    python3 benches/joining.py target/release/partita [--only NAME ...]

Prints one JSON object for each benchmark, and exits with 1 if one misses its target. It runs in
network namespaces of its own, so the models must have been downloaded. It needs Linux, unshare,
nsenter and iproute2, and no privileges.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
COUNTING = ", ".join(map(str, range(1, 40))) + ","
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
URL = "http://127.0.0.1:8080"
PIPE = subprocess.PIPE

Figures = dict[str, float | bool]


@dataclass
class Bench:
    binary: str
    folder: Path
    split: str

    @contextmanager
    def running(self, host: str, *arguments: str, prefix: Sequence[str] = ()) -> Iterator[subprocess.Popen[str]]:
        """The command, with the settings and caches of a machine of its own."""
        own = {name: str(self.folder / host / name) for name in ["XDG_CONFIG_HOME", "XDG_CACHE_HOME"]}
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        command = [*prefix, self.binary, *arguments, "--device", "cpu", "--threads", "1"]
        with subprocess.Popen(command, stdout=PIPE, text=True, env={**os.environ, **own, "HF_HOME": hub}) as process:
            try:
                yield process
            finally:
                process.kill()


def line_of(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    return process.stdout.readline()


def status() -> Any:
    with HTTP.open(f"{URL}/status") as reply:
        return json.load(reply)


@dataclass
class Stream:
    """A greedy answer, with the time at which each part came."""

    tokens: int
    parts: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    enough: threading.Event = field(default_factory=threading.Event)

    def read(self) -> "Stream":
        body = {"prompt": COUNTING, "max_tokens": self.tokens, "temperature": 0, "stream": True, "ignore_eos": True}
        request = urllib.request.Request(f"{URL}/v1/completions", json.dumps(body).encode())
        with HTTP.open(request) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    self.parts.append(json.loads(line[6:])["choices"][0]["text"])
                    self.times.append(time.monotonic())
                if self.enough.is_set():
                    break
        return self

    def longest_pause(self, start: float, end: float) -> float:
        return max(after - before for before, after in pairwise(self.times) if after > start and before < end)

    def speed(self) -> float:
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])


@contextmanager
def machine(number: int) -> Iterator[list[str]]:
    """A network namespace on the switch, as the prefix of a command that runs there."""
    plug = (
        f"ip link add name cable type veth peer name port{number} netns {os.getpid()};"
        f"ip address add 10.7.0.{number}/24 dev cable; ip link set cable up; echo; exec cat"
    )
    with subprocess.Popen(["unshare", "--net", "sh", "-ec", plug], stdin=PIPE, stdout=PIPE, text=True) as holder:
        line_of(holder)
        subprocess.check_call(["ip", "link", "set", f"port{number}", "master", "switch", "up"])
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


def computes(name: str) -> bool:
    return any(rank["name"] == name and rank["exchanges"] for rank in status()["ranks"])


def join_and_leave(bench: Bench) -> Figures:
    """Two new machines join during an answer and are sent their weights, and then one gets SIGTERM."""
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        serve = ["serve", "--invite", "--model", SMALL, "--split", bench.split]
        server = stack.enter_context(bench.running("coordinator", *serve))
        printed = line_of(server).split()[1:]
        line_of(server)
        stream, waits, ranks = Stream(4000), [], []
        reading = pool.submit(stream.read)
        while len(stream.parts) < 20:
            time.sleep(0.05)
        first = time.monotonic()
        for number in [2, 3]:
            prefix, name, began = stack.enter_context(machine(number)), f"pc{number}", time.monotonic()
            join = [*printed, "--name", name, "--share", "1", "--checkpoint", "off"]
            ranks.append(stack.enter_context(bench.running(name, *join, prefix=prefix)))
            while not computes(name):
                time.sleep(0.1)
            waits.append(time.monotonic() - began)
            time.sleep(5)
        signalled = time.monotonic()
        ranks[0].terminate()
        left_well, left = ranks[0].wait() == 0, time.monotonic()
        time.sleep(1)
        stream.enough.set()
        reading.result()
        undisturbed = left_well and stream.times[-1] > left and status()["failovers"] == 0
    with bench.running("alone", "serve", "--model", SMALL) as server:
        line_of(server)
        same = "".join(Stream(len(stream.parts) + 8).read().parts).startswith("".join(stream.parts))
    pause = stream.longest_pause(signalled, left + 1)
    return {
        "join_seconds": max(waits),
        "joining_pause_seconds": stream.longest_pause(first, signalled),
        "handover_seconds": left - signalled,
        "leaving_pause_seconds": pause,
        "tokens": len(stream.parts),
        "same_text": same,
        "met": max(waits) < 10 and pause < 0.2 and same and undisturbed,
    }


def second_start(bench: Bench) -> Figures:
    """What the coordinator reads, as a part of what its two ranks hold."""
    file = bench.folder / "cluster.toml"
    file.write_text("split = 'layers'\n" + 2 * "[[rank]]\nstart = 'process'\ncheckpoint = 'off'\nshare = 1\n")
    parts = []
    for _ in range(2):
        with bench.running("granite", "serve", "--model", GRANITE, "--cluster", str(file)) as server:
            line_of(server)
            read = int(Path(f"/proc/{server.pid}/io").read_text().split()[1])
            parts.append(read / sum(rank["weight_bytes"] for rank in status()["ranks"]))
    return {"first_start": parts[0], "second_start": parts[1], "met": parts[1] < 0.1}


def open_page(bench: Bench) -> Figures:
    """Decode speed while /status is asked for as the page does, and ten times as often."""

    def speed(interval: float) -> float:
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(Stream(80).read)
            while interval and not reading.done():
                status()
                time.sleep(interval)
            return reading.result().speed()

    with bench.running("page", "serve", "--model", SMALL, "--ranks", "2", "--split", "layers") as server:
        line_of(server)
        rounds = [[speed(interval) for interval in [0, 1, 0.1]] for _ in range(7)]
    one, ten = (statistics.median(speeds[index] / speeds[0] for speeds in rounds) for index in [1, 2])
    return {"speed_with_one_page": one, "speed_with_ten_pages": ten, "met": one > 0.98}


BENCHMARKS = {run.__name__: run for run in [join_and_leave, second_start, open_page]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--split", default="layers", help="of the cluster that machines join")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin"
    if not arguments.inside:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"])
    switch = "ip link add name switch type bridge; ip address add 10.7.0.1/24 dev switch; ip link set switch up"
    subprocess.check_call(["sh", "-ec", f"ip link set lo up; {switch}"])
    met = True
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            figures = BENCHMARKS[name](Bench(os.path.abspath(arguments.binary), Path(folder), arguments.split))
        print(json.dumps({"benchmark": name, **figures}), flush=True)
        met &= bool(figures["met"])
    sys.exit(not met)


if __name__ == "__main__":
    main()
