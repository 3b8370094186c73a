"""One bf16 layer of experts with PyTorch's grouped_mm, timed as src/bin/gpu_experts.rs is.

Rows and routes start on the host and the answer ends there. Rows travel as bf16 through pinned
memory, which favours PyTorch: Partita takes and returns f32 in ordinary memory.
"""

import statistics
import time

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

# Hidden size, intermediate size, experts and routes per row.
SHAPES = {
    "Granite": (1024, 512, 32, 8),
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "Mixtral": (4096, 14336, 8, 2),
}
WARM_UP = 20
CALLS = 100


def matrices(experts: int, rows: int, columns: int) -> Tensor:
    """Random weights, one row per output, in the order that grouped_mm takes them."""
    weights = torch.randn(experts, rows, columns, device="cuda", dtype=torch.bfloat16)
    return weights.mul_(columns**-0.5).transpose(1, 2)


def layer(gate_up: Tensor, down: Tensor, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The layer's output on the device, for operands on the host."""
    rows, chosen, weights = (part.cuda(non_blocking=True) for part in (rows, chosen, weights))
    count, top = chosen.shape
    experts, order = chosen.flatten().sort()
    every_expert = torch.arange(len(down), device="cuda")
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    gate, up = grouped_mm(rows[order // top], gate_up, offs=ends).chunk(2, dim=1)
    terms = grouped_mm(silu(gate) * up, down, offs=ends)
    by_row = torch.empty_like(terms).index_copy_(0, order, terms).view(count, top, -1)
    return (by_row * weights[..., None]).sum(1)


def median_microseconds(gate_up: Tensor, down: Tensor, count: int, top: int) -> float:
    """The time of one call, with fresh routes on each."""
    experts, hidden, _ = gate_up.shape
    rows = torch.randn(count, hidden).bfloat16().pin_memory()
    answer = torch.empty_like(rows).pin_memory()
    weights = torch.full((count, top), 1 / top).bfloat16().pin_memory()
    times = []
    for _ in range(WARM_UP + CALLS):
        chosen = torch.rand(count, experts).topk(top).indices.pin_memory()
        began = time.perf_counter()
        answer.copy_(layer(gate_up, down, rows, chosen, weights))
        times.append(time.perf_counter() - began)
    return statistics.median(times[WARM_UP:]) * 1e6


def main() -> None:
    """Prints the table."""
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}, median microseconds")
    print(f"{'':<14} {'1 row':>8} {'32 rows':>8} {'512 rows':>8}")
    for name, (hidden, width, experts, top) in SHAPES.items():
        gate_up, down = matrices(experts, 2 * width, hidden), matrices(experts, hidden, width)
        times = (median_microseconds(gate_up, down, count, top) for count in (1, 32, 512))
        print(f"{name:<14}", *(f"{each:>8.0f}" for each in times))


if __name__ == "__main__":
    main()
