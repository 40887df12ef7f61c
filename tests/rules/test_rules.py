"""Every shipped rule, on each back end, against float64 autograd of a plain forward."""

import inspect
import itertools
from dataclasses import replace

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from bngraph.backends.libraries import named_library
from tests import references
from tests.references import MODE_IDS, MODES, NORMS, expected, sample
from tests.rules.calls import GRAPH_IDS, GRAPHS, Call, assert_close, check, full_size, named

NUMPY = named_library("numpy")
WITH_CHANNELS = [mode for mode in GRAPHS if "c" in getattr(rules, mode[0]).signature.axes]
WITH_CHANNELS.append(("group_norm", {}))

every_graph = pytest.mark.parametrize(("name", "switches"), GRAPHS, ids=GRAPH_IDS)


def check_subsets(case, library):
    call, wanted = Call(case, library), expected(case).grads
    for count in range(len(wanted)):
        for subset in itertools.combinations(wanted, count):
            assert_close(call.grads(wrt=subset), {name: wanted[name] for name in subset})


@pytest.mark.sample(40)
@pytest.mark.parametrize(("name", "switches"), MODES, ids=MODE_IDS)
def test_every_setting_and_every_subset_of_gradients_on_the_host(name, switches, host):
    check(sample(name, switches), host)
    check_subsets(sample(name, switches), host)


@every_graph
def test_outputs_state_and_gradients(name, switches, library):
    check(sample(name, switches), library)


@pytest.mark.sample(8)
@every_graph
def test_every_subset_of_gradients(name, switches, library):
    check_subsets(sample(name, switches), library)


@pytest.mark.parametrize("shape", [(6, 4), (4, 6, 7), (2, 2, 3, 1, 5)], ids=str)
@every_graph
def test_other_ranks(name, switches, shape, host):
    if (name, len(shape)) == ("instance_norm", 2):
        shape = (6, 4, 2)
    check(sample(name, switches, shape=shape, trailing=min(2, len(shape) - 1)), host)


@pytest.mark.sample(14)
@pytest.mark.parametrize(("name", "switches"), WITH_CHANNELS, ids=str)
def test_channels_last(name, switches, library):
    case = sample(name, switches)

    def moved(name, array):
        if array.ndim == 4:
            return np.moveaxis(array, 1, -1)
        return np.moveaxis(array, 0, -1) if array.ndim == 3 and name != "mask" else array

    last = replace(
        case,
        inputs={name: moved(name, array) for name, array in case.inputs.items()},
        cotangents=(moved("dy", case.dy),),
    )
    found = Call(last, library, layout="NHWC").everything()
    assert_close(named(found), {n: moved(n, a) for n, a in named(expected(case)).items()})


@pytest.mark.parametrize("name", NORMS)
def test_arguments_and_defaults_are_those_of_the_reference(name):
    def arguments(function):
        return {p.name: p.default for p in inspect.signature(function).parameters.values()}

    own, wanted = arguments(getattr(rules, name).function), arguments(references.FORWARDS[name])
    if wanted.pop("floats", None):
        wanted |= {"eps": 1e-5, "momentum": 0.1}
    assert list(own.items()) == list(wanted.items())


@pytest.mark.parametrize(("name", "switches"), [m for m in GRAPHS if m[0] != "softmax"], ids=str)
def test_norms_name_their_statistics_in_every_mode(name, switches):
    wanted = {"var", "inv_std"} if "rms" in name else {"mean", "var", "inv_std"}
    assert wanted <= set(getattr(rules, name).trace(switches).named)


@pytest.mark.parametrize("training", [True, False])
def test_zero_scale_under_a_residual_that_is_half_zeros(training, library):
    case = sample("batch_norm_add_relu", {"training": training})
    residual = np.maximum(case.inputs["residual"], 0)
    case = case.with_inputs(scale=np.zeros(4), bias=np.zeros(4), residual=residual)
    found = check(case, library)
    assert 0.4 < (residual == 0).mean() < 0.6
    assert np.array_equal(found.grads["residual"], np.where(residual > 0, case.dy, 0))


@pytest.mark.parametrize("padding", [np.nan, np.inf])
@pytest.mark.parametrize("training", [True, False])
def test_padding_that_is_masked_out_reaches_nothing(training, padding, library):
    case = sample("masked_batch_norm", {"training": training})
    valid = full_size(case, case.inputs["mask"])
    padded = replace(
        case.with_inputs(x=np.where(valid, case.inputs["x"], padding)),
        cotangents=(np.where(valid, case.dy, padding),),
    )
    assert_close(named(Call(padded, library).everything()), named(expected(case)))


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_valid_positions_leave_no_nan(count, library):
    case = sample("masked_batch_norm")
    mask = np.arange(90).reshape(6, 3, 5) < count
    x = np.where(full_size(case, mask), case.inputs["x"], np.nan)
    found = Call(case.with_inputs(x=x, mask=mask), library).everything()
    old_mean = case.inputs["running_mean"]
    new_mean = 0.75 * old_mean + 0.25 * x[0, :, 0, 0] if count else old_mean
    assert_close(found.state, {"running_mean": new_mean, "running_var": case.inputs["running_var"]})
    zeros = {"x": np.zeros_like(x), "scale": np.zeros(4)}
    assert_close(found.grads, zeros | {"bias": case.dy[0, :, 0, 0] * count})


def test_softmax_with_ties_huge_values_and_masked_logits(library):
    case = sample("softmax")
    x = np.round(case.inputs["x"])
    x[0] += 1e4
    x[1] -= 1e4
    x[2:, ..., 0] = x[3:, ..., 3] = -np.inf
    check(case.with_inputs(x=x), library)


def test_batch_renorm_clips_on_both_sides(library):
    state = {"running_std": np.array([0.1, 2, 30, 2]), "running_mean": np.array([0.5, 9, 0, -9])}
    check(sample("batch_renorm").with_inputs(**state), library)


def test_a_ghost_size_must_divide_the_batch_only_in_training():
    case = sample("ghost_batch_norm", {"training": False}, ghost_size=4)
    check(case, NUMPY)
    with pytest.raises(bg.ShapeError, match="ghost_size"):
        Call(replace(case, switches={"training": True}), NUMPY)


@pytest.mark.parametrize(("name", "switches"), GRAPHS, ids=GRAPH_IDS)
def test_an_absent_parameter_is_its_initial_value(name, switches):
    case = sample(name, switches)
    declared = getattr(rules, name).signature.inputs
    absent = {n: each.init for n, each in declared.items() if each.role == "param"}
    filled = case.with_inputs(**{n: np.full_like(case.inputs[n], v) for n, v in absent.items()})
    given = replace(case, inputs={n: a for n, a in case.inputs.items() if n not in absent})
    wanted = {n: a for n, a in named(expected(filled)).items() if n[1:] not in absent}
    assert_close(named(Call(given, NUMPY).everything()), wanted)
