"""What the planner needs to know of a GPU."""

from dataclasses import dataclass

KB, MB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Device:
    """`arch` is the compute capability, 90 for sm_90. Bandwidth is the datasheet's, in bytes/s."""

    name: str
    arch: int
    sm_count: int
    shared_per_sm: int
    shared_per_block: int
    l2_bytes: int
    bandwidth: float
    threads_per_sm: int = 2048
    cooperative: bool = True
    # SMs that a grid with barriers leaves free, as all its blocks must be resident at once.
    reserved_sms: int = 0


DEVICES = {
    "h200": Device("H200", 90, 132, 228 * KB, 227 * KB, 60 * MB, 4.8e12),
    "h100": Device("H100", 90, 132, 228 * KB, 227 * KB, 50 * MB, 3.35e12),
    "a100": Device("A100", 80, 108, 164 * KB, 163 * KB, 40 * MB, 2.0e12),
    "a10": Device("A10", 86, 72, 100 * KB, 99 * KB, 6 * MB, 0.6e12, threads_per_sm=1536),
    "l40s": Device("L40S", 89, 142, 100 * KB, 99 * KB, 96 * MB, 0.864e12, threads_per_sm=1536),
}
