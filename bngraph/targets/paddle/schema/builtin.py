"""The operators of Paddle 3.3 whose entries are built in.

The entries are interface declarations from PaddlePaddle/Paddle (Apache License 2.0).
"""

from collections.abc import Mapping
from typing import Any

from bngraph import rules
from bngraph.graph.definition import Rule
from bngraph.targets.paddle.schema.entry import Entry, parse_entry

_ENTRIES = """
- backward_op : batch_norm_grad
  forward : batch_norm (Tensor x, Tensor mean, Tensor variance, Tensor scale, Tensor bias,
    bool is_test, float momentum, float epsilon, str data_format, bool use_global_stats,
    bool trainable_statistics) -> Tensor(out), Tensor(mean_out), Tensor(variance_out),
    Tensor(saved_mean), Tensor(saved_variance), Tensor(reserve_space)
  args : (Tensor x, Tensor scale, Tensor bias, Tensor mean_out, Tensor variance_out,
    Tensor saved_mean, Tensor saved_variance, Tensor reserve_space, Tensor out_grad,
    float momentum, float epsilon, str data_format, bool is_test, bool use_global_stats,
    bool trainable_statistics)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad)
  infer_meta :
    func : GeneralTernaryGradInferMeta
    param : [x, scale, bias]
  kernel :
    func : batch_norm_grad
    data_type : out_grad
  optional : scale, bias, mean_out, variance_out, reserve_space
  backward : batch_norm_double_grad

- backward_op : group_norm_grad
  forward : group_norm (Tensor x, Tensor scale, Tensor bias, float epsilon = 1e-5,
    int groups = -1, str data_format = "NCHW") -> Tensor(y), Tensor(mean), Tensor(variance)
  args : (Tensor x, Tensor scale, Tensor bias, Tensor y, Tensor mean, Tensor variance,
    Tensor y_grad, float epsilon, int groups, str data_format)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad)
  infer_meta :
    func : GeneralTernaryGradInferMeta
    param : [y, scale, bias]
  kernel :
    func : group_norm_grad
    data_type : y_grad
  optional : scale, bias
  inplace : (y_grad -> x_grad)

- backward_op : instance_norm_grad
  forward : instance_norm (Tensor x, Tensor scale, Tensor bias, float epsilon)
    -> Tensor(y), Tensor(saved_mean), Tensor(saved_variance)
  args : (Tensor x, Tensor scale, Tensor bias, Tensor saved_mean, Tensor saved_variance,
    Tensor y_grad, float epsilon = 1e-5)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad)
  infer_meta :
    func : InstanceNormGradInferMeta
  kernel :
    func : instance_norm_grad
    data_type : x
  optional : scale, bias
  no_need_buffer : bias
  backward : instance_norm_double_grad

- backward_op : layer_norm_grad
  forward : layer_norm (Tensor x, Tensor scale, Tensor bias, float epsilon = 1e-5,
    int begin_norm_axis = 1) -> Tensor(out), Tensor(mean), Tensor(variance)
  args : (Tensor x, Tensor scale, Tensor bias, Tensor mean, Tensor variance, Tensor out_grad,
    float epsilon = 1e-5, int begin_norm_axis = 1)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad)
  infer_meta :
    func : LayerNormGradInferMeta
    param : [x, scale, bias]
  kernel :
    func : layer_norm_grad
    data_type : x
  optional : scale, bias
  no_need_buffer : bias

- backward_op : softmax_grad
  forward : softmax (Tensor x, int axis) -> Tensor(out)
  args : (Tensor out, Tensor out_grad, int axis)
  output : Tensor(x_grad)
  infer_meta :
    func : UnchangedInferMeta
    param : [out]
  kernel :
    func : softmax_grad
"""

BUILTIN_RULES = (
    rules.batch_norm,
    rules.group_norm,
    rules.instance_norm,
    rules.layer_norm,
    rules.softmax,
)

# What an operator's tensors hold, where their names would mislead.
KNOWN_MEANINGS = {
    "batch_norm_grad": {
        "mean_out": "running_mean",
        "variance_out": "running_var",
        "saved_variance": "inv_std",
    },
    "instance_norm_grad": {"saved_variance": "inv_std"},
}


# Saved tensors that an operator flattens.
FLAT_TENSORS = {"instance_norm_grad": ("saved_mean", "saved_variance")}

# Entries that Paddle keeps twice, for its dynamic and its static graphs.
_SPLIT = """add add_double add_triple assign batch_norm divide elementwise_pow hardswish maximum min
    minimum multiply multiply_double softmax subtract subtract_double"""
SPLIT_ENTRIES = frozenset(f"{name}_grad" for name in _SPLIT.split())
# And those that only its dynamic graph has.
EAGER_ENTRIES = frozenset({"maximum_double_grad", "minimum_double_grad"})

# Operators whose forward has a decomposition, and whose rules are registered in a list apart.
_DECOMPOSED = """batch_norm bce_loss dropout elu gelu group_norm hardsigmoid hardswish instance_norm
    layer_norm leaky_relu masked_fill mean p_norm relu relu6 silu softmax softsign swiglu swish"""
DECOMPOSED = frozenset(_DECOMPOSED.split())


def builtin_entry(rule: Rule) -> Entry | None:
    return parse_entry(_ENTRIES, f"{rule.name}_grad") if rule in BUILTIN_RULES else None


def rule_for(rule: Rule, entry: Entry, options: Mapping[str, Any], bind: Mapping[str, str]) -> Rule:
    """Paddle's batch norm picks its mode by three flags, as `paddle_batch_norm` does."""
    flags = {each.name for each in entry.attributes} & {"use_global_stats", "trainable_statistics"}
    names_mode = "training" in options or any("training" in ours for ours in bind.values())
    return (
        rules.paddle_batch_norm if rule is rules.batch_norm and flags and not names_mode else rule
    )
