"""`spconv.pytorch.functional`: adding tensors whose voxels differ."""

from ..._eager import never_compiled
from .._coordinates import Coordinates
from .._ops import summed
from .._unsupported import unsupported
from .core import SparseConvTensor, checked_input

__all__ = ["sparse_add", "sparse_add_hash_based"]


@never_compiled
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on the sorted union of the voxels.

    It keeps the `indice_dict` of the largest operand if that one holds every voxel.
    """
    if not tens:
        raise ValueError("sparse_add needs at least one tensor")
    parts = [(checked_input(x, f"tensor {i}").features, x._rows()) for i, x in enumerate(tens)]
    frames = [rows.frame for _, rows in parts]
    if len(set(frames)) > 1:
        found = [(list(frame.shape or ()), frame.batch_size) for frame in frames]
        raise ValueError(f"the tensors must agree in spatial_shape and batch_size, got {found}")
    features, rows = summed(parts, frames[0])
    largest = max(tens, key=lambda x: x.features.shape[0])
    out = largest._with(features)
    out._coordinates = Coordinates(None, rows)
    if rows.count != largest.features.shape[0]:
        out.indice_dict = {}
    return out


sparse_add_hash_based = sparse_add

_ADVICE = "call the layers, which keep their neighbour tables private"
indice_conv = unsupported("functional.indice_conv", _ADVICE)
indice_subm_conv = unsupported("functional.indice_subm_conv", _ADVICE)
indice_inverse_conv = unsupported("functional.indice_inverse_conv", _ADVICE)
indice_maxpool = unsupported("functional.indice_maxpool", _ADVICE)
implicit_gemm = unsupported("functional.implicit_gemm", _ADVICE)
