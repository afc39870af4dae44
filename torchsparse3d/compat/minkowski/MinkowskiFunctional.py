"""`torch.nn.functional` on a tensor's features. A loss returns its value; the rest, a tensor."""

from collections.abc import Callable
from typing import Any

import torch

from ._rows import FeatureRows

_ROW_WISE = """
    alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid
    hardswish hardtanh leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu
    selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div
    l1_loss mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss
"""


def _on_features(name: str, is_loss: bool) -> Callable[..., FeatureRows | torch.Tensor]:
    function = getattr(torch.nn.functional, name)

    def call(input: FeatureRows, *args: Any, **kwargs: Any) -> FeatureRows | torch.Tensor:
        result = function(input.F, *args, **kwargs)
        return result if is_loss else input._with(result)

    call.__name__ = call.__qualname__ = name
    return call


globals().update({name: _on_features(name, False) for name in _ROW_WISE.split()})
globals().update({name: _on_features(name, True) for name in _LOSSES.split()})
