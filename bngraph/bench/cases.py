"""What the benchmark measures. The planner never sees these shapes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bngraph import rules
from bngraph.graph.definition import Rule
from bngraph.graph.patterns import is_run

# (channels, side): how many of ResNet-50's 53 batch norms have that shape.
RESNET50 = {
    (64, 112): 1, (64, 56): 6, (256, 56): 4, (128, 56): 1, (128, 28): 7, (512, 28): 5,
    (256, 28): 1, (256, 14): 11, (1024, 14): 7, (512, 14): 1, (512, 7): 5, (2048, 7): 4,
}  # fmt: skip
_OTHER_SHAPES = (
    ((4096, 1024), "NC"),
    ((262144, 64), "NC"),
    ((32, 256, 1000), "NCL"),
    ((2, 32, 1024, 1024), "NCHW"),
    ((16, 3, 512, 512), "NCHW"),
)
# As in Inception, MobileNet, EfficientNet, a detector at batch 2, and a network for video.
_ODD_SHAPES = (
    (64, 80, 73, 73),
    (64, 288, 35, 35),
    (128, 24, 56, 56),
    (32, 1392, 9, 9),
    (64, 67, 27, 27),
    (2, 256, 100, 167),
    (8, 45, 16, 56, 56),
)
_LARGE_SHAPES = ((128, 256, 56, 56), (128, 512, 28, 28), (128, 1024, 14, 14))
_ROWS = ((16384, 1024), (16384, 4096))
_GROUPED = (32, 320, 64, 64)

# Sized for a CPU, each with the dtype that it has unless one is asked for.
_CPU_TRAINING = (
    (rules.batch_norm, (32, 256, 56, 56), "NCHW", "float32"),
    (rules.batch_norm, (32, 512, 28, 28), "NCHW", "float32"),
    (rules.batch_norm, (32, 1024, 14, 14), "NCHW", "float32"),
    (rules.batch_norm, (32, 2048, 7, 7), "NCHW", "float32"),
    (rules.batch_norm, (8, 16, 8, 8), "NCHW", "float32"),
    (rules.batch_norm, (32, 112, 112, 64), "NHWC", "float32"),
    (rules.batch_norm, (32, 14, 14, 256), "NHWC", "float32"),
    (rules.batch_norm, (32, 56, 56, 256), "NHWC", "bfloat16"),
    (rules.batch_norm, (8192, 1024), "NC", "float32"),
    (rules.layer_norm, (2048, 4096), None, "float32"),
    (rules.layer_norm, (16384, 768), None, "float32"),
    (rules.rms_norm, (4096, 4096), None, "bfloat16"),
    (rules.group_norm, (8, 320, 64, 64), "NCHW", "float32"),
    (rules.batch_norm_add_relu, (32, 512, 28, 28), "NCHW", "float32"),
    (rules.masked_batch_norm, (32, 512, 1000), "NCL", "float32"),
    (rules.add_rms_norm, (4096, 4096), None, "bfloat16"),
    (rules.adaptive_layer_norm, (32, 256, 1152), None, "float32"),
)
_CPU_EVAL = (((32, 512, 28, 28), "NCHW"), ((32, 28, 28, 512), "NHWC"))

SUITES = ("resnet50", "shapes", "odd", "eval", "fused", "norms", "cpu")

# A CPU takes this share of each batch, and of the elements of a rule's default shape.
_CPU_SHARE = 32
_DEFAULT_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Case:
    """`shape` is that of the first input, in the order that the `layout` option gives."""

    rule: Rule
    shape: tuple[int, ...]
    dtype: str
    options: Mapping[str, Any] = field(default_factory=dict)
    suite: str | None = None
    # How many of its suite's network's layers have this shape.
    layers: int = 1

    @property
    def layout(self) -> str | None:
        return self.options.get("layout")

    @property
    def settings(self) -> dict[str, Any]:
        """The options but for the layout, which the strides of a case's tensors carry."""
        return {name: value for name, value in self.options.items() if name != "layout"}

    @property
    def title(self) -> str:
        """All but the shape."""
        options = [f"{name}={value}" for name, value in self.settings.items()]
        return " ".join(filter(None, [self.rule.name, *options, self.layout, self.dtype]))

    def __str__(self) -> str:
        return f"{self.title} {shape_text(self.shape)}"


def shape_text(shape: tuple[int, ...] | list[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def suite_cases(suite: str, dtypes: tuple[str, ...], on_card: bool) -> list[Case]:
    if suite == "cpu":
        return _cpu_cases(dtypes)
    cases = []
    for dtype in dtypes:
        for rule, (batch, *rest), layout, options, layers in _members(suite):
            shape = (batch if on_card else max(batch // _CPU_SHARE, 2), *rest)
            given = {**options, "layout": layout} if layout else options
            cases.append(Case(rule, shape, dtype, given, suite, layers))
    return sorted(cases, key=lambda case: (dtypes.index(case.dtype), case.title))


def _cpu_cases(dtypes: tuple[str, ...]) -> list[Case]:
    cases = [
        Case(rule, shape, dtype, {"layout": layout} if layout else {}, "cpu")
        for rule, shape, layout, dtype in _CPU_TRAINING
    ]
    cases += [
        Case(rules.batch_norm, shape, "float32", {"training": False, "layout": layout}, "cpu")
        for shape, layout in _CPU_EVAL
    ]
    return [replace(case, dtype=dtype) for dtype in dtypes for case in cases] or cases


_Member = tuple[Rule, tuple[int, ...], str | None, dict[str, Any], int]


def _members(suite: str) -> Iterator[_Member]:
    shape: tuple[int, ...]
    if suite == "resnet50":
        for (channels, side), layers in RESNET50.items():
            yield from _both_layouts(rules.batch_norm, (128, channels, side, side), layers)
    elif suite == "shapes":
        for shape, layout in _OTHER_SHAPES:
            yield rules.batch_norm, shape, layout, {}, 1
    elif suite == "odd":
        for shape in _ODD_SHAPES:
            yield from _both_layouts(rules.batch_norm, shape)
    elif suite == "eval":
        for shape in _LARGE_SHAPES:
            yield from _both_layouts(rules.batch_norm, shape, training=False)
    elif suite == "fused":
        for shape in _LARGE_SHAPES:
            yield from _both_layouts(rules.batch_norm_add_relu, shape)
        yield from _both_layouts(rules.masked_batch_norm, (64, 512, 1000))
    else:
        for shape in _ROWS:
            yield rules.layer_norm, shape, None, {}, 1
            yield rules.rms_norm, shape, None, {}, 1
        yield from _both_layouts(rules.group_norm, _GROUPED)


def _both_layouts(
    rule: Rule, shape: tuple[int, ...], layers: int = 1, **options: Any
) -> Iterator[_Member]:
    batch, channels, *spatial = shape
    sides = {1: "L", 2: "HW", 3: "DHW"}[len(spatial)]
    yield rule, shape, f"NC{sides}", options, layers
    yield rule, (batch, *spatial, channels), f"N{sides}C", options, layers


def default_shape(rule: Rule, options: Mapping[str, Any], on_card: bool) -> tuple[int, ...]:
    """A shape for the first input of any rule, large enough that its time is bytes."""
    checked = rule.options(options)
    layout, sizes = checked.layout, checked.sizes
    items = layout.arrange(rule.signature.first.pattern).items
    spatial = 2 if layout.rank is None else layout.rank - len(items) + 1
    width = 128 if ("...",) in items[1:] or len(items) > 2 else 1024
    shape: list[int] = []
    for position, item in enumerate(items):
        given = [length for axis in item for length in sizes.get(axis, ())]
        if all(axis in sizes for axis in item):
            shape += given if item and is_run(item[0]) else [math.prod(given)]
        elif item == ("...",):
            shape += [28] * spatial if position or layout.rank else [1]
        else:
            unit = math.prod(given)
            shape.append(-(-width // unit) * unit if position else unit)
    if shape and not all(axis in sizes for axis in items[0]):
        elements = _DEFAULT_ELEMENTS // (1 if on_card else _CPU_SHARE)
        shape[0] *= max(elements // math.prod(shape), 2)
    return tuple(shape)
