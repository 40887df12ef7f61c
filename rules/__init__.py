"""The shipped rules. Each holds only a forward, written against the public interface."""

from bngraph.rules.adaptive_layer_norm import adaptive_layer_norm
from bngraph.rules.add_rms_norm import add_rms_norm
from bngraph.rules.batch_norm import batch_norm
from bngraph.rules.batch_norm_add_relu import batch_norm_add_relu
from bngraph.rules.batch_norm_relu import batch_norm_relu
from bngraph.rules.batch_renorm import batch_renorm
from bngraph.rules.cross_entropy import cross_entropy
from bngraph.rules.darknet_batch_norm import darknet_batch_norm
from bngraph.rules.geglu import geglu
from bngraph.rules.ghost_batch_norm import ghost_batch_norm
from bngraph.rules.group_norm import group_norm
from bngraph.rules.instance_norm import instance_norm
from bngraph.rules.layer_norm import layer_norm
from bngraph.rules.masked_batch_norm import masked_batch_norm
from bngraph.rules.mxnet_batch_norm import mxnet_batch_norm
from bngraph.rules.paddle_batch_norm import paddle_batch_norm
from bngraph.rules.per_activation_norm import per_activation_norm
from bngraph.rules.qk_norm_rope import qk_norm_rope
from bngraph.rules.rms_norm import rms_norm
from bngraph.rules.softmax import softmax
from bngraph.rules.swiglu import swiglu
from bngraph.rules.weight_standardization import weight_standardization

__all__ = [
    "adaptive_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "batch_norm_add_relu",
    "batch_norm_relu",
    "batch_renorm",
    "cross_entropy",
    "darknet_batch_norm",
    "geglu",
    "ghost_batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "masked_batch_norm",
    "mxnet_batch_norm",
    "paddle_batch_norm",
    "per_activation_norm",
    "qk_norm_rope",
    "rms_norm",
    "softmax",
    "swiglu",
    "weight_standardization",
]
