"""The cosine embedding criterion, on similarities that are already computed."""

from typing import Any

import torch
from torch import Tensor

from ...._checks import FLOATS, INTEGERS, as_real, check_same_device, check_tensor
from ....backend import accumulator_dtype
from ....backend import points as backend
from .._amp import amp_function, wants_grad


def cosine_embedding_criterion(similarity: Tensor, label: Tensor, margin: float = 0.0) -> Tensor:
    """Per element, not reduced: `1 - s` where the label is 1, else `max(0, s - margin)`.

    The gradient is -1 for label 1; otherwise it is 1 where `s >= margin` and 0 below. A NaN stays
    NaN, in the gradient too. The result is float32, or float64 for float64 similarities.

    Args:
        similarity: any shape.
        label: the same shape, of any real dtype.

    Returns:
        The losses, in that shape.
    """
    check_tensor("similarity", similarity, getattr(similarity, "shape", ()))
    check_tensor("label", label, similarity.shape, (*FLOATS, *INTEGERS, torch.bool))
    check_same_device(similarity=similarity, label=label)
    values = similarity.to(accumulator_dtype(similarity.dtype))
    inputs = (values, label == 1, as_real("margin", margin))
    if wants_grad(similarity):
        return _criterion(*inputs)
    return backend.cosine_embedding_criterion(*inputs)[0]


class _CosineEmbeddingCriterion:
    @staticmethod
    def forward(ctx: Any, similarity: Tensor, similar: Tensor, margin: float) -> Tensor:
        losses, slopes = backend.cosine_embedding_criterion(similarity, similar, margin)
        ctx.save_for_backward(slopes)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.saved_tensors[0], None, None


_criterion = amp_function(_CosineEmbeddingCriterion)
