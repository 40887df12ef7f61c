"""Emitted code is as accurate and as careful as `bg.compile`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph import rules
from tests.targets import emitted

every_target = pytest.mark.parametrize("target", emitted.TARGETS)
MAKE = {"numpy": np.asarray, "torch": torch.tensor, "jax": emitted.jax.numpy.asarray}


@pytest.mark.parametrize(
    ("target", "unwritable"),
    [
        ("numpy", np.broadcast_to(1.0, 3)),
        ("numpy", np.ones(3, int)),
        ("torch", torch.ones(1).expand(3)),
        ("torch", torch.ones(3, dtype=torch.int64)),
    ],
)
def test_state_is_written_whole_or_not_at_all(target, unwritable):
    x, mean = MAKE[target](np.arange(6.0).reshape(2, 3)), MAKE[target](np.zeros(3))
    with pytest.raises((TypeError, ValueError), match="running_var"):
        emitted.function_of(rules.batch_norm, target)(x, None, None, mean, unwritable)
    assert not mean.any() and (unwritable == 1).all()


@every_target
def test_a_flat_image_normalises_to_zero(target):
    x = MAKE[target](np.full((6, 2, 201, 203), 3456.789, np.float32))
    y = emitted.function_of(rules.instance_norm, target)(x, None, None)
    assert np.abs(np.asarray(y)).max() < 1e-3


@every_target
@pytest.mark.filterwarnings("ignore")
def test_squares_that_overflow_do_not_give_zeros(target):
    x = MAKE[target](np.array([[3e30, -4e30]], np.float32))
    y = np.asarray(emitted.function_of(rules.rms_norm, target)(x, None))
    assert np.isnan(y).all() or np.allclose(y, np.array([3, -4]) / 12.5**0.5)


@every_target
def test_a_message_stays_as_it_was_written(target):
    @bg.rule(x="n d")
    def picky(x):
        bg.require(x.size("d") > 2, 'größe "d" \\ {n} ≥ 3')
        return x * x

    with pytest.raises(ValueError, match=r'größe "d" \\ \{n\} ≥ 3'):
        emitted.function_of(picky, target)(MAKE[target](np.ones((1, 2))))


@every_target
@pytest.mark.parametrize("name", ["dx", "dy", "y", "dw", "saved", "axes", "dtype"])
def test_a_switch_may_have_a_generated_name(target, name):
    scope = {}
    exec(f"def named(x, w, *, {name}=True): return (x - x.mean('n') * {name}) * w", scope)
    x, dy = np.random.default_rng(0).normal(size=(2, 4, 3))
    rule, w = bg.rule(x="n c", w="c")(scope["named"]), np.array([2.0, 3, 5])
    grads = emitted.run(rule, target, [x, w], (dy,))[1]
    np.testing.assert_allclose(grads["x"], (dy - dy.mean(0)) * w)


SHARDED = """
import jax, numpy as np, bngraph as bg, bngraph.rules
from jax.sharding import Mesh, PartitionSpec as P
exec(bg.emit(bngraph.rules.layer_norm, to="jax")["layer_norm.py"])
x, dy = np.random.default_rng(0).normal(size=(2, 6, 5)).astype("f4")
mesh = Mesh(np.array(jax.devices()), ("rows",))
layer = jax.shard_map(layer_norm, mesh=mesh, in_specs=(P("rows"), P(), P()), out_specs=P("rows"))
dscale, dbias = jax.grad(lambda *p: (layer(x, *p) * dy).sum(), (0, 1))(x[0], x[1])
np.testing.assert_allclose(dbias, dy.sum(0), atol=1e-5)
np.testing.assert_allclose(dscale, (dy * jax.nn.standardize(x)).sum(0), atol=1e-4)
"""


def test_jax_under_shard_map():
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=3", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], env=os.environ | devices, check=True)
