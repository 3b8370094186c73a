"""Measures how real processes that divide the experts fail over, balance, load and idle, and how well that is predicted.

    python3 benches/cluster.py target/release/partita [--model M] [--only NAME ...]

Prints one JSON object for each benchmark, and exits with 1 if one misses its target.
It needs Linux with two cores, taskset, unshare and iproute2, and no privileges.
"""

import argparse
import json
import os
import select
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EQUAL = "share = 1\n"
HERE = "[[rank]]\nshare = 1\n"
CHILD = "[[rank]]\nstart = 'process'\nshare = 1\n"

# A private loopback, on which all links together get 1 Gbit/s.
SHAPE = (
    "PATH=$PATH:/usr/sbin; ip link set lo up; "
    'tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 20ms; exec "$@"'
)
GIGABIT = ["unshare", "--map-root-user", "--net", "sh", "-ec", SHAPE, "sh"]

Figures = dict[str, float | bool]


@dataclass
class Bench:
    binary: str
    model: str
    folder: Path
    flags: Sequence[str] = ()

    def command(self, tables: str, *arguments: str) -> list[str]:
        """Writes a cluster file, and gives a command that uses it."""
        file = self.folder / "cluster.toml"
        file.write_text(f"cache = 'cache'\n{tables}")
        return [self.binary, *arguments, "--model", self.model, "--cluster", str(file), *self.flags]


@contextmanager
def running(command: Sequence[str], log: str = "partita=warn") -> Iterator[subprocess.Popen[bytes]]:
    pipe, env = subprocess.PIPE, {**os.environ, "RUST_LOG": log}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def report(command: Sequence[str]) -> Any:
    return json.loads(subprocess.check_output([*command, "--json"]))


def children(pid: int) -> list[int]:
    return [int(child) for child in subprocess.check_output(["pgrep", "-P", str(pid)]).split()]


def pause(bench: Bench, blow: signal.Signals, prefix: Sequence[str]) -> float:
    """The longest wait for a token after one of three ranks has had the blow."""
    ask = ["run", "--raw", "--prompt", "1, 2, 3, 4,", "--max-tokens", "60", "--temperature", "0"]
    with running([*prefix, *bench.command("cache_size = 0\n" + HERE + 2 * CHILD, *ask)]) as run:
        assert run.stdout and run.stderr
        arrivals: list[float] = []
        while os.read(run.stdout.fileno(), 4096):
            arrivals.append(time.monotonic())
            if len(arrivals) == 10:
                os.kill(children(run.pid)[0], blow)
        log = run.stderr.read().decode()
        if run.wait() != 0 or "is lost" not in log:
            raise RuntimeError(f"the answer did not survive a loss: {log}")
    return max(after - before for before, after in pairwise(arrivals[9:]))


def failover(bench: Bench, prefix: Sequence[str] = ()) -> Figures:
    killed, frozen = (pause(bench, blow, prefix) for blow in (signal.SIGKILL, signal.SIGSTOP))
    return {"killed_seconds": killed, "frozen_seconds": frozen, "met": max(killed, frozen) < 3}


def pinned() -> list[list[str]]:
    """What puts a command on the first core, and on the second."""
    return [["taskset", "-c", str(core)] for core in sorted(os.sched_getaffinity(0))[:2]]


@contextmanager
def listening(bench: Bench, prefix: Sequence[str], cache: str = "0") -> Iterator[str]:
    """The address of a rank that is running already, and keeps a `cache` of that size."""
    keys = str(bench.folder / "keys.pem")
    report([bench.binary, "init", str(bench.folder / "cluster.toml"), "--keys", keys])
    listen = ["rank", "--listen", "127.0.0.1:0", "--keys", keys, "--json"]
    listen += ["--cache", str(bench.folder / "cache"), "--cache-size", cache]
    with running([*prefix, bench.binary, *listen]) as rank:
        assert rank.stdout
        yield json.loads(rank.stdout.readline())["address"]


def pair(address: str, share: str) -> str:
    return f"keys = 'keys.pem'\n[[rank]]\n{share}[[rank]]\naddress = '{address}'\n{share}"


def balance(bench: Bench, slowed: int) -> Figures:
    """One of two ranks shares its core with a busy loop, and so has half the speed. Three rounds."""
    cores = pinned()
    with listening(bench, cores[1]) as address, running([*cores[slowed], "sh", "-c", "while :; do :; done"]):
        prefill = ["bench", "--new-tokens", "0", "--repeat", "1"]
        runs = [report([*cores[0], *bench.command(pair(address, share), *prefill)]) for share in [EQUAL, ""] * 3]
    speeds = [run["prefill_tokens_per_second"] for run in runs]
    before, after = statistics.median(speeds[::2]), statistics.median(speeds[1::2])
    shards = [rank["shard_bytes"] for rank in runs[-1]["ranks"]]
    return {
        "equal_tokens_per_second": before,
        "measured_tokens_per_second": after,
        "slow_rank_share": shards[slowed] / sum(shards),
        "ratio": after / before,
        "met": after / before >= 1.25,
    }


@contextmanager
def delayed(address: str, seconds: float) -> Iterator[str]:
    """An address from which packets reach `address` late by `seconds`, and come back as late."""
    host, port = address.split(":")
    rank, stop = (host, int(port)), threading.Event()

    def relay(middle: socket.socket) -> None:
        waiting: deque[tuple[float, bytes, object]] = deque()
        coordinator: object = None
        while not stop.is_set():
            if select.select([middle], [], [], max(waiting[0][0] - time.monotonic(), 0) if waiting else 0.1)[0]:
                packet, sender = middle.recvfrom(1 << 16)
                coordinator = coordinator if sender == rank else sender
                waiting.append((time.monotonic() + seconds, packet, coordinator if sender == rank else rank))
            while waiting and waiting[0][0] <= time.monotonic():
                _, packet, receiver = waiting.popleft()
                assert isinstance(receiver, tuple)
                middle.sendto(packet, receiver)

    with socket.socket(type=socket.SOCK_DGRAM) as middle, ThreadPoolExecutor() as threads:
        middle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
        middle.bind(("127.0.0.1", 0))
        threads.submit(relay, middle)
        try:
            yield f"127.0.0.1:{middle.getsockname()[1]}"
        finally:
            stop.set()


def prediction(bench: Bench) -> Figures:
    """What `plan` predicts for two ranks on a delayed link, over what `bench` then measures."""
    figures: Figures = {}
    cores = pinned()
    with listening(bench, cores[1]) as direct:
        for milliseconds in [1, 4]:
            with delayed(direct, milliseconds / 2e3) as address:
                plan, run = (
                    report([*cores[0], *bench.command(pair(address, EQUAL), *command)])
                    for command in [["plan"], ["bench", "--repeat", "1", "--new-tokens", "32"]]
                )
            name = f"{milliseconds}_ms"
            figures[f"prefill_{name}"] = 512 / plan["prefill_seconds"] / run["prefill_tokens_per_second"]
            figures[f"decode_{name}"] = 1 / plan["decode_seconds"] / run["decode_tokens_per_second"]
    return {**figures, "met": all(abs(ratio - 1) <= 0.25 for ratio in figures.values())}


def loading(bench: Bench) -> Figures:
    """One child takes all shards. The time is that of the whole command."""

    def start(settings: str) -> tuple[float, float]:
        command = bench.command(
            settings + CHILD, "bench", "--prompt-tokens", "0", "--new-tokens", "0"
        )
        begun = time.monotonic()
        (rank,) = report(command)["ranks"]
        held = rank["shard_bytes"]
        return held / 1e6 / (time.monotonic() - begun), rank["shipped_bytes"] / held

    (uncached, _), (first, _), (second, resent) = start("cache_size = 0\n"), start(""), start("")
    return {
        "uncached_mb_per_second": uncached,
        "filling_cache_mb_per_second": first,
        "from_cache_mb_per_second": second,
        "part_sent_again": resent,
        "met": uncached >= 500 and resent < 0.01,
    }


def idle(bench: Bench, seconds: float = 5) -> Figures:
    """The processor time of a coordinator and two children that wait for a question."""

    def used(pids: list[int]) -> float:
        threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    command = bench.command("cache_size = 0\n" + HERE + 2 * CHILD, "chat")
    with running(command, log="partita=info") as chat:
        assert chat.stderr
        next(line for line in chat.stderr if b" load: " in line and b"close" in line)
        # The threads that loaded the weights must end first, or their time would go with them.
        time.sleep(12)
        pids = [chat.pid, *children(chat.pid)]
        before = used(pids)
        time.sleep(seconds)
        percent = 100 * (used(pids) - before) / seconds
    return {"percent_of_a_core": percent, "met": 0 <= percent < 1}


BENCHMARKS: dict[str, Callable[[Bench], Figures]] = {
    "failover": failover,
    "failover-gigabit": lambda bench: failover(bench, GIGABIT),
    "balance-slow-helper": lambda bench: balance(bench, 1),
    "balance-slow-coordinator": lambda bench: balance(bench, 0),
    "prediction": prediction,
    "loading": loading,
    "idle": idle,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    arguments = parser.parse_args()
    met = True
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(str(arguments.binary.resolve()), arguments.model, Path(folder), ["--split", "experts"])
            figures = BENCHMARKS[name](bench)
        print(json.dumps({"benchmark": name, **figures}), flush=True)
        met = met and bool(figures["met"])
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
