import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import bngraph as bg
import bngraph.torch as bt
from bngraph import rules
from tests import references
from tests.torch.comparing import rand
from tests.torch.rule_cases import layer_for

each_mode = pytest.mark.parametrize(("name", "switches"), references.MODES, ids=references.MODE_IDS)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_equal_arrays(found, wanted):
    assert_close(found, torch.utils._pytree.tree_map(torch.tensor, wanted), check_device=False)


def check_first_order(case, device):
    layer, arguments, tensors = layer_for(case, device)
    outputs, wanted = as_tuple(layer(*arguments)), references.expected(case)
    torch.autograd.backward(outputs, [torch.tensor(dy, device=device) for dy in case.cotangents])
    assert_equal_arrays(outputs, wanted.outputs)
    assert_equal_arrays({name: tensors[name].grad for name in wanted.grads}, wanted.grads)
    assert_equal_arrays(dict(layer.named_buffers()), wanted.state)


def check_second_order(case, device):
    layer, arguments, tensors = layer_for(case, device)
    tangents = references.sample_tangents(case)
    cotangents = [torch.tensor(dy, device=device, requires_grad=True) for dy in case.cotangents]
    leaves = [tensors[name] for name in tangents]
    grads = torch.autograd.grad(layer(*arguments), leaves, cotangents, create_graph=True)
    pairs = zip(grads, tangents.values(), strict=True)
    total = sum((grad * torch.tensor(tangent, device=device)).sum() for grad, tangent in pairs)
    found = torch.autograd.grad(total, leaves + cotangents, materialize_grads=True)
    by_input, by_cotangent = references.expected_second_order(case, tangents)
    assert_equal_arrays(list(found), [*by_input.values(), *by_cotangent])


@each_mode
def test_every_shipped_rule(name, switches, device):
    case = references.sample(name, switches)
    check_first_order(case, device)
    check_second_order(case, device)


@each_mode
def test_every_shipped_rule_in_forward_mode(name, switches, device):
    case = references.sample(name, switches)
    layer, arguments, tensors = layer_for(case, device)
    tangents = references.sample_tangents(case)

    def call(moving):
        given = {n: moving.get(n, t) for n, t in tensors.items() if any(t is a for a in arguments)}
        held = {n: t for n, t in moving.items() if n not in given}
        return as_tuple(torch.func.functional_call(layer, held, (), given))

    primals = {name: tensors[name].detach() for name in tangents}
    directions = {name: torch.tensor(each, device=device) for name, each in tangents.items()}
    _, found = torch.func.jvp(call, (primals,), (directions,))
    assert_equal_arrays(found, references.expected_second_order(case, tangents)[1])
    assert_equal_arrays(dict(layer.named_buffers()), references.expected(case).state)


def test_double_backward_reads_a_packed_gate(launches):
    check_second_order(references.sample("batch_norm_add_relu", {"training": True}), "cpu")
    assert len(launches) >= 1


def test_a_residual_is_not_kept_for_the_backward():
    layer = bt.module(rules.batch_norm_add_relu, c=4, dtype=torch.float64)
    x, residual = rand(3, 4, 5).requires_grad_(), rand(3, 4, 5).requires_grad_()
    y = layer(x, residual)
    saved = y.grad_fn.saved_tensors
    assert sum(each.nbytes for each in saved if each.shape == x.shape) == x.nbytes + x.numel()


@pytest.mark.parametrize("how", ["backward", "create_graph", "func", "hessian"])
def test_masked_padding_reaches_no_derivative(how):
    case = references.sample("masked_batch_norm", {"training": True})
    padded = np.where(case.inputs["mask"][:, None], case.inputs["x"], np.nan)
    results = []
    for each in (case, case.with_inputs(x=padded)):
        layer, (x, mask), _ = layer_for(each, "cpu")

        def loss(x, scale, layer=layer, mask=mask):
            return torch.func.functional_call(layer, {"scale": scale}, (x, mask)).sin().sum()

        inputs = (x, layer.scale)
        if how == "func":
            results.append(torch.func.grad(loss, (0, 1))(*inputs))
        elif how == "hessian":
            ones = tuple(map(torch.ones_like, inputs))
            results.append(torch.autograd.functional.vhp(loss, inputs, ones)[1])
        else:
            results.append(
                torch.autograd.grad(loss(*inputs), inputs, create_graph=how != "backward")
            )
    assert_close(*results)


@bg.rule(
    x="n c t",
    gain=bg.param("c", init=0.5),
    shift=bg.param("", init=0.25),
    peak=bg.state("c", init=1),
    calls=bg.state("", init=0),
)
def response_norm(x, gain, shift, peak, calls, *, training=True, floor=0.2):
    energy = bg.norm(x, "t")
    if training:
        peak.update(bg.maximum(peak, bg.abs(x).max("n t")))
        calls.update(calls + 1)
    response = energy / (energy.mean("c") + floor)
    return bg.clip(x * response * gain, -peak, peak) + shift, response, x


def test_a_rule_of_ones_own(any_device):
    layer = bt.module(response_norm, c=4, floor=0.3, device=any_device, dtype=torch.float64)
    assert list(layer.state_dict()) == ["gain", "shift", "peak", "calls"]
    assert repr(layer) == "RuleModule(response_norm, training=True, c=4, floor=0.3)"
    x = rand(3, 4, 5, device=any_device)
    x[0, 1] = 0
    x.requires_grad_()
    response = x.norm(dim=2) / (x.norm(dim=2).mean(1, keepdim=True) + 0.3)
    wanted = (x * response[..., None] * layer.gain[:, None]).clamp(-1, 1) + layer.shift, response, x
    found, leaves = layer(x), (x, layer.gain, layer.shift)
    assert_close(found, wanted)
    assert found[2].data_ptr() != x.data_ptr()
    grads = (
        torch.autograd.grad(y.sin().sum() + r.exp().sum(), leaves) for y, r, _ in (found, wanted)
    )
    assert_close(*grads)
    assert_close(layer.peak, x.abs().amax((0, 2)))
    assert layer.calls.item() == 1


def test_a_custom_rule_passes_gradcheck_in_every_way():
    layer = bt.module(response_norm, c=2, dtype=torch.float64).eval()
    x = rand(2, 2, 3).requires_grad_()
    checks = {"check_batched_grad": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(layer, x, **checks)
    assert torch.autograd.gradgradcheck(layer, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", ["batch_norm", "darknet_batch_norm", "paddle_batch_norm"])
def test_eval_stops_the_updates(name):
    layer, x = bt.module(getattr(rules, name), c=4), torch.randn(6, 4)
    layer.eval()(x)
    assert not layer.running_mean.any()
    layer.train()(x)
    assert layer.running_mean.all()


def test_a_given_switch_stays_and_a_float_can_change():
    layer, x = bt.module(rules.batch_norm, c=4, training=False, layout="NLC"), torch.randn(2, 3, 4)
    layer.eps = 3
    assert_close(layer.train()(x), x / 2)


def test_copies_and_a_fresh_start():
    layer, x = bt.module(rules.batch_renorm, c=4, momentum=0.5), torch.randn(6, 4)
    layer(x)
    twins = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    assert_close([twin(x) for twin in twins], [layer(x)] * 2)
    layer.reset_parameters()
    assert_close(layer.state_dict(), bt.module(rules.batch_renorm, c=4).state_dict())


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (rules.batch_norm, {}, "pass c=..."),
        (rules.group_norm, {"groups": 2}, "pass k=..."),
        (rules.batch_norm, {"c": 4, "epsilon": 1}, "no option 'epsilon'"),
        (rules.batch_norm, {"c": 4, "sync": "t"}, "one of the axes"),
        (torch.relu, {}, "@bg.rule"),
        (bg.rule(x="c", type=bg.param("c"))(lambda x, type: x * type), {"c": 2}, "'type'"),
    ],
)
def test_bad_options(rule, options, message):
    with pytest.raises(bg.OptionError, match=message):
        bt.module(rule, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "takes these tensors: x, mask"),
        ((torch.ones(3, 5), torch.ones(3).bool()), "axis 'c'"),
        ((torch.ones(3, 4), torch.ones(3)), "mask has dtype float32"),
        ((np.ones((3, 4)), torch.ones(3).bool()), "x is a ndarray"),
        ((torch.ones(3, 4), 1.0), "mask is a float"),
        ((torch.ones(3, 4), torch.ones(3, device="meta").bool()), "one device"),
        ((torch.ones(3, 4).to_sparse(), torch.ones(3).bool()), "dense"),
    ],
)
def test_bad_calls_change_nothing(arguments, message):
    layer = bt.module(rules.masked_batch_norm, c=4)
    with pytest.raises(bg.Error, match=message):
        layer(*arguments)
    assert not layer.running_mean.any()


def test_a_float_that_requires_a_gradient_is_refused():
    layer = bt.module(rules.rms_norm, d=4)
    layer.eps = torch.tensor(0.1, requires_grad=True)
    with pytest.raises(bg.ArrayError, match="eps requires a gradient"):
        layer(torch.randn(3, 4))
