"""Every shipped rule's derived graphs against float64 autograd."""

import numpy as np
import pytest

from bngraph import rules
from tests import references
from tests.autodiff.graphs import check_all_orders
from tests.graph.layers import SHIPPED
from tests.references import MODE_IDS, MODES


def test_every_shipped_rule_has_a_reference():
    assert sorted([*references.FORWARDS, *SHIPPED]) == sorted(rules.__all__)


@pytest.mark.parametrize(("name", "switches"), MODES, ids=MODE_IDS)
def test_forward_backward_jvp_and_double_backward(name, switches):
    check_all_orders(getattr(rules, name), references.sample(name, switches))


@pytest.mark.parametrize("training", [True, False])
def test_higher_derivatives_at_a_relus_kink(training):
    case = references.sample("batch_norm_add_relu", {"training": training})
    residual = np.maximum(case.inputs["residual"], 0)
    case = case.with_inputs(scale=np.zeros(4), bias=np.zeros(4), residual=residual)
    check_all_orders(rules.batch_norm_add_relu, case)


@pytest.mark.parametrize("training", [True, False])
def test_higher_derivatives_with_nan_in_the_padding(training):
    case = references.sample("masked_batch_norm", {"training": training})
    x = np.where(case.inputs["mask"][:, None], case.inputs["x"], np.nan)
    check_all_orders(rules.masked_batch_norm, case.with_inputs(x=x))
