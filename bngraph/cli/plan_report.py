"""A plan as data, and that data as text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from bngraph.backends.cpu.jit import assembly
from bngraph.backends.cpu.kernel import kernel_text
from bngraph.backends.cpu.plan import CpuKernel, CpuPlan
from bngraph.backends.cuda.kernel_source import kernel_source, skeleton
from bngraph.backends.cuda.nvrtc import device_header
from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.plan import Plan
from bngraph.backends.cuda.planner.traffic import launch_traffic
from bngraph.schedule.setting import Setting
from bngraph.schedule.traffic import floor_traffic

PASSES = ("forward", "backward")


def describe(setting: Setting, plans: Sequence[Plan | CpuPlan], source: bool) -> dict[str, Any]:
    first, plan = setting.forms[setting.trace.signature.first.name], plans[0]
    report: dict[str, Any] = {
        "rule": setting.trace.name,
        "switches": dict(setting.trace.switches),
        "shape": first.shape,
        "dtype": first.dtype,
        "device": plan.device.name if isinstance(plan, Plan) else f"CPU ({plan.host.cpu})",
        "saved": list(setting.passes.saved),
        **{name: _describe_pass(plan) for name, plan in zip(PASSES, plans, strict=True)},
    }
    if source:
        shared = [device_header(), skeleton()] if isinstance(plan, Plan) else []
        texts = (text for plan in plans for text in _sources(plan))
        report["source"] = "\n".join([*shared, *dict.fromkeys(texts)])
    return report


def _sources(plan: Plan | CpuPlan) -> list[str]:
    if isinstance(plan, Plan):
        return [kernel_source(plan, launch).text for launch in plan.launches]
    return [assembly(kernel_text(kernel.variant).text, plan.host) for kernel in plan.kernels]


def _describe_pass(plan: Plan | CpuPlan) -> dict[str, Any]:
    if isinstance(plan, Plan):
        kernels, storage = [_describe_kernel(plan, each) for each in plan.launches], plan.storage
    else:
        kernels, storage = list(map(_describe_cpu_kernel, plan.kernels)), plan.call.storage
    read: Counter[str] = Counter()
    for kernel in kernels:
        read.update(kernel["reads"])
    floor = floor_traffic(plan.call, storage)
    elements = {name: storage[name].elements(plan.call.lengths) for name in plan.call.storage}
    return {
        "kernels": kernels,
        "bytes": sum(kernel["bytes"] for kernel in kernels),
        "floor": floor.total,
        "times_read": {
            name: round(read[name] / nbytes, 3)
            for name, nbytes in floor.reads.items()
            if kernels and nbytes and elements[name] == max(elements.values())
        },
    }


def _describe_cpu_kernel(kernel: CpuKernel) -> dict[str, Any]:
    return {
        "name": kernel.kind,
        "kind": "vector",
        "sweeps": kernel.variant.group.sweeps,
        "lanes": kernel.variant.lanes,
        "tasks": kernel.launches[0].tasks,
        "cells_per_slab": min(kernel.tiling.slab, kernel.layout.cells),
        "parts_per_slab": kernel.tiling.parts,
        "streams": bool(kernel.launches[0].words.get(("streams",))),
        "reads": kernel.traffic.reads,
        "writes": kernel.traffic.writes,
        "bytes": kernel.traffic.total,
    }


def _describe_kernel(plan: Plan, launch: PlannedLaunch) -> dict[str, Any]:
    tiling, geometry, traffic = launch.tiling, launch.geometry, launch_traffic(plan, launch)
    return {
        "name": kernel_source(plan, launch).name,
        "kind": launch.kind,
        "sweeps": len(launch.sweeps),
        "blocks": tiling.blocks,
        "threads": tiling.shape.threads,
        "shared_bytes": tiling.shared_bytes,
        "vector_bytes": geometry.vector * geometry.item_bytes,
        "barrier": tiling.barrier,
        "blocks_per_slab": tiling.parts,
        "on_chip": launch.parked_share() if launch.parked else None,
        "reads": traffic.reads,
        "writes": traffic.writes,
        "bytes": traffic.total,
    }


def heading(report: dict[str, Any]) -> str:
    switches = ", ".join(f"{name}={value!r}" for name, value in report["switches"].items())
    shape = " x ".join(map(str, report["shape"])) or "a scalar"
    return f"{report['rule']}{f' with {switches}' if switches else ''}: {shape}, {report['dtype']}"


def lines(report: dict[str, Any]) -> list[str]:
    text = [f"{heading(report)}, planned for the {report['device']}"]
    for name in PASSES:
        text += ["", *_pass_lines(name, report[name])]
    text += ["", f"Saved for the backward: {', '.join(report['saved']) or 'nothing'}."]
    return text + (["", report["source"]] if "source" in report else [])


def _pass_lines(name: str, described: dict[str, Any]) -> list[str]:
    moved, floor, kernels = described["bytes"], described["floor"], described["kernels"]
    ratio = f" ({moved / floor:.2f} times)" if floor else ""
    text = [
        f"{name.capitalize()}: {_counted(len(kernels), 'kernel')}, moving {_size(moved)} against a "
        f"floor of {_size(floor)}{ratio}"
    ]
    for number, kernel in enumerate(kernels, 1):
        text += [f"  {number}. {kernel['kind']} kernel {kernel['name']}"]
        details = _cpu_kernel_lines(kernel) if "tasks" in kernel else _kernel_lines(kernel)
        details += [
            f"{way:6} {', '.join(f'{array} {_size(n)}' for array, n in kernel[way].items())}"
            for way in ("reads", "writes")
            if kernel[way]
        ]
        text += [f"     {line}" for line in details]
    if times := described["times_read"]:
        counts = (f"{array} {'once' if n == 1 else f'{n:g} times'}" for array, n in times.items())
        text.append(f"  Full-size inputs are read from memory: {', '.join(counts)}.")
    return text


def _kernel_lines(kernel: dict[str, Any]) -> list[str]:
    work = ["merges the blocks' partial sums"]
    if kernel["sweeps"]:
        work = [f"{_counted(kernel['sweeps'], 'sweep')} with {kernel['vector_bytes']}-byte loads"]
    if kernel["on_chip"] == 1:
        work.append("all data stays on chip")
    elif kernel["on_chip"] is not None:
        work.append(f"{kernel['on_chip']:.0%} stays on chip, and the rest is read again")
    if kernel["barrier"]:
        work.append(f"groups of {kernel['blocks_per_slab']} blocks meet at a barrier")
    return [
        f"{_counted(kernel['blocks'], 'block')} of {kernel['threads']} threads, each with "
        f"{_size(kernel['shared_bytes'])} of shared memory",
        "; ".join(work),
    ]


def _cpu_kernel_lines(kernel: dict[str, Any]) -> list[str]:
    slabs = f"slabs of {_counted(kernel['cells_per_slab'], 'cell')}"
    parts = f", cut into {kernel['parts_per_slab']} parts" * (kernel["parts_per_slab"] > 1)
    return [
        f"{_counted(kernel['tasks'], 'task')} on {slabs}{parts}",
        f"{_counted(kernel['sweeps'], 'sweep')} with {kernel['lanes']} lanes"
        + "; results bypass the cache" * kernel["streams"],
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"
