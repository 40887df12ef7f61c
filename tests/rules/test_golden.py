"""Recorded runs of seven frameworks' batch norms. `golden/README.md` describes the files."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.references import Case
from tests.rules.calls import Call, named

FILES = sorted(Path(__file__).with_name("golden").glob("*.json"))


def rule_and_switches(framework, flags):
    if framework == "torch":
        return "batch_norm", {"training": flags["training"]}
    if framework == "darknet":
        return "darknet_batch_norm", {"train": bool(flags["train"])}
    if framework == "mxnet":
        return "mxnet_batch_norm", {name: flags[name] for name in flags if name != "axis"}
    if framework == "paddle":
        return "paddle_batch_norm", flags
    training = {
        "onnxruntime": flags.get("training_mode"),
        "keras": flags.get("training") and flags.get("trainable"),
        "flax": not flags.get("use_running_average"),
    }[framework]
    return "paddle_batch_norm", {"is_test": not training}


def floats_of(record):
    """eps and momentum as the framework's kernel received them."""
    floats = {"eps": record["eps"], "momentum": record["momentum"]}
    if floats["momentum"] is None:
        floats["momentum"] = 1 / (record["flags"]["num_batches_tracked"] + 1)
    rounded = {"paddle": floats, "onnxruntime": floats, "mxnet": ["momentum"]}
    return floats | {n: float(np.float32(floats[n])) for n in rounded.get(record["framework"], ())}


def test_all_cases_are_there():
    assert len(FILES) == 14


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_right_outputs_match_and_wrong_ones_differ(path, library):
    record = json.loads(path.read_text())
    arrays = {n: np.array(a, np.float64) for n, a in record["inputs"].items() if a is not None}
    dy = arrays.pop("dy", np.ones_like(arrays["x"]))
    rule, switches = rule_and_switches(record["framework"], record["flags"])
    case = Case(rule, arrays, (dy,), switches, floats=floats_of(record))
    layout = "n c ..." if record["layout"] == "NCHW" else "n ... c"
    found = named(Call(case, library, layout=layout).everything())
    found["y"] = found["y0"]
    tolerance = 1e-13 if record["dtype"] == "float64" else 1e-6
    for name, recorded in record["outputs"].items():
        difference = np.abs(found[name] - recorded).max() / max(1, np.abs(recorded).max())
        assert difference > 1e-3 if name in record["wrong"] else difference < tolerance, name
