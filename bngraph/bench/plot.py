"""Each contender's speed as a share of the floor's, one row for each case."""

from typing import BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bngraph.bench.records import OURS, PEERS, Measurement, resnet50_networks, total
from bngraph.bench.report import BenchReport

_MARKERS = dict(zip((OURS, *PEERS), "osD^vPX", strict=True))


def save_plot(report: BenchReport, file: BinaryIO, kind: str) -> None:
    rows: dict[str, list[Measurement]] = {
        f"ResNet-50's 53 layers, {name}": layers
        for name, layers in resnet50_networks(report.measurements).items()
    }
    rows |= {str(each.case): [each] for each in report.measurements}
    figure = Figure(figsize=(10, 1.8 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for colour, (name, marker) in enumerate(_MARKERS.items()):
        points = [
            (floor / time, row)
            for row, layers in enumerate(rows.values())
            if (floor := total(layers, "floor")) and (time := total(layers, name))
        ]
        if points:
            shares, places = zip(*points, strict=True)
            size, depth = (45, 3) if name == OURS else (22, 2)
            axes.scatter(
                shares, places, size, f"C{colour}", marker=marker, label=name, zorder=depth
            )
    axes.axvline(1, color="grey", linestyle="--", label="floor")
    axes.set_yticks(range(len(rows)), list(rows), fontsize=8, parse_math=False)
    axes.set_ylim(len(rows), -1)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("share of the floor's speed, forward plus backward (higher is better)")
    axes.set_title(report.device)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(_MARKERS) + 1, frameon=False)
    figure.savefig(file, format=kind)
