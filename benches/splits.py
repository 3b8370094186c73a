"""Measures what a second machine adds: two processes of one core each, beside one of them and llama.cpp.

    python3 benches/splits.py target/release/partita PEER [--only NAME ...] [--rounds N]

PEER is the folder that benches/llama-cpp.sh makes. Prints one JSON object for each benchmark, with
the median of each figure over the rounds. It needs Linux with two cores, and taskset.
"""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from cluster import Bench, children, listening, pinned, report, running

Figures = dict[str, float]

# Neither machine has room for the whole of Granite in Q4_K_M.
HALF = "memory = '500 MiB'\n"

DECODE = ["bench", "--repeat", "1", "--prompt-tokens", "0", "--new-tokens", "128"]
PREFILL = ["bench", "--repeat", "1", "--prompt-tokens", "2048", "--new-tokens", "0"]
CROWD = ["bench", "--repeat", "1", "--prompt-tokens", "0", "--new-tokens", "32", "--sequences", "32"]
DEEP = ["bench", "--repeat", "1", "--prompt-tokens", "0", "--depth", "5120"]


@dataclass
class Link:
    milliseconds: float
    megabits: int


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def slowed(peer: Path, address: str, link: Link) -> Iterator[str]:
    """An address that leads to `address` over `link`."""
    port = free_port()
    relay = [peer / "bin/slow-link", port, address.split(":")[1], link.milliseconds, link.megabits]
    with running([str(word) for word in relay]):
        time.sleep(0.2)
        yield f"127.0.0.1:{port}"


def pair(address: str, settings: str = "", each: str = "") -> str:
    return f"keys = 'keys.pem'\n{settings}[[rank]]\n{each}[[rank]]\naddress = '{address}'\n{each}"


def speed(command: list[str]) -> float:
    """The one speed that `partita bench` was asked for."""
    run = report(command)
    if len(run["ranks"]) > 1 and not all(rank["exchanges"] for rank in run["ranks"]):
        raise RuntimeError(f"a rank did not compute: {run}")
    return float(run["prefill_tokens_per_second"] + run["decode_tokens_per_second"])


def alone(bench: Bench, arguments: list[str], prefix: list[str]) -> float:
    return speed([*prefix, bench.binary, *arguments, "--model", bench.model])


def llama_decode(bench: Bench, peer: Path, link: Link) -> float:
    """Half of the 24 layers are on an RPC worker. It is the better of flash attention on and off."""
    first, second = pinned()
    port = free_port()
    with (
        running([*second, str(peer / "bin/ggml-rpc-server"), "-t", "1", "-p", str(port), "-c"]),
        slowed(peer, f"127.0.0.1:{port}", link) as address,
    ):
        time.sleep(0.5)
        test = ["-m", bench.model, "-t", "1", "-p", "0", "-n", "64", "-r", "1", "-fa", "0,1", "-o", "json"]
        command = [*first, str(peer / "bin/llama-bench"), "--rpc", address, "-ngl", "12", *test]
        runs = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return float(max(run["avg_ts"] for run in runs))


def stages(bench: Bench, peer: Path, link: Link) -> Figures:
    """The planner chooses the split."""
    first, second = pinned()
    figures: Figures = {}
    with listening(bench, second, cache="4GiB") as direct, slowed(peer, direct, link) as address:
        for name, arguments in {"decode": DECODE, "prefill": PREFILL, "crowd": CROWD}.items():
            one = alone(bench, arguments, first)
            two = speed([*first, *bench.command(pair(address, each=HALF), *arguments)])
            figures |= {f"{name}_alone": one, name: two, f"{name}_ratio": two / one}
        plan = report([*first, *bench.command(pair(address, each=HALF), "plan")])
    llama = llama_decode(bench, peer, link)
    return figures | {
        "stages": len(plan["stages"]),
        "decode_over_predicted": figures["decode"] * plan["decode_seconds"],
        "llama_decode": llama,
        "decode_over_llama": figures["decode"] / llama,
    }


def heads(bench: Bench, _peer: Path) -> Figures:
    """Decode is compared with one rank on both cores, and prefill with one core."""
    first, second = pinned()
    figures: Figures = {}
    with listening(bench, second, cache="4GiB") as address:
        for name, arguments, cores in [("decode", DECODE, []), ("deep", DEEP, []), ("prefill", PREFILL, first)]:
            one = alone(bench, arguments, cores)
            two = speed([*first, *bench.command(pair(address, "split = 'tensor'\n", "share = 1\n"), *arguments)])
            figures |= {f"{name}_alone": one, name: two, f"{name}_ratio": two / one}
    return figures


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def failover(bench: Bench, _peer: Path) -> Figures:
    """The second stage is killed under a chat of 2,000 tokens, and does not return."""
    first, second = pinned()
    ask = ["run", "--raw", "--prompt", "1, 2, 3, 4, " * 166, "--max-tokens", "60", "--temperature", "0"]
    with listening(bench, second, cache="4GiB") as address:
        command = [*first, *bench.command(pair(address, "split = 'layers'\n", HALF), *ask)]
        with running(command) as run:
            assert run.stdout and run.stderr
            (rank,) = set(children(os.getpid())) - {run.pid}
            arrivals: list[float] = []
            while os.read(run.stdout.fileno(), 4096):
                arrivals.append(time.monotonic())
                if len(arrivals) == 10:
                    peaks = {"coordinator_peak_mb": peak_megabytes(run.pid), "rank_peak_mb": peak_megabytes(rank)}
                    os.kill(rank, signal.SIGKILL)
            log = run.stderr.read().decode()
            if run.wait() != 0 or "is lost" not in log:
                raise RuntimeError(f"the answer did not survive a loss: {log}")
    return peaks | {
        "pause_seconds": max(after - before for before, after in pairwise(arrivals[9:])),
        "one_prefill_seconds": 2000 / alone(bench, PREFILL, first),
    }


BENCHMARKS: dict[str, Callable[[Bench, Path], Figures]] = {
    "wi-fi": lambda bench, peer: stages(bench, peer, Link(4, 300)),
    "gigabit": lambda bench, peer: stages(bench, peer, Link(0.2, 1000)),
    "heads": heads,
    "failover": failover,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peer = arguments.peer.resolve()
    with tempfile.TemporaryDirectory() as folder:
        # Both programs keep the weights that cross a link, so that only the first round sends them.
        os.environ["LLAMA_CACHE"] = folder
        bench = Bench(str(arguments.binary.resolve()), str(peer / "granite-Q4_K_M.gguf"), Path(folder))
        for name in arguments.only:
            rounds = [BENCHMARKS[name](bench, peer) for _ in range(arguments.rounds)]
            medians = {key: round(statistics.median(run[key] for run in rounds), 3) for key in rounds[0]}
            print(json.dumps({"benchmark": name, **medians}), flush=True)


if __name__ == "__main__":
    main()
