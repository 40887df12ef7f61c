"""The bytes that a plan moves between memory and the chip."""

from bngraph.backends.cuda.planner.launch import PlannedLaunch
from bngraph.backends.cuda.planner.plan import Plan
from bngraph.graph.node import walk
from bngraph.schedule.traffic import ByteCounts


def launch_traffic(plan: Plan, launch: PlannedLaunch) -> ByteCounts:
    group = launch.group
    roots = [node for level in launch.sweeps for node in group.sweep_roots(level)]
    roots += [store.node for store in launch.cell_stores]
    roots += [each.term for step in group.rounds_under(roots) for each in step.accumulators]
    reads = {}
    for node in walk(roots):
        if (name := group.loads.get(node)) and name in plan.storage:
            passes = launch.passes_over(name) if node.axes == group.domain else 1
            reads[name] = round(plan.nbytes(name) * max(passes, 1))
    swept = [s for s in group.element_stores + group.column_sums if s.level in launch.sweeps]
    writes = {store.name: plan.nbytes(store.name) for store in (*swept, *launch.cell_stores)}
    if launch.parts > 1:
        levels = [launch.level] if launch.phase == "merge" else launch.sweeps
        per_cell = sum(n for at, n in enumerate(launch.demands.totals_bytes) if at in levels)
        if partials := per_cell * launch.geometry.cells * launch.parts:
            writes |= {"partial sums": partials} if launch.phase != "merge" else {}
            reads |= {"partial sums": partials} if launch.phase != "sweep" else {}
    return ByteCounts(reads, writes)
