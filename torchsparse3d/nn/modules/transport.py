"""The earth mover's loss."""

from torch import Tensor, nn

from ..functional.transport.earth_mover import check_options, earth_mover_distance

__all__ = ["EMDLoss"]


class EMDLoss(nn.Module):
    """The earth mover's distance of each pair of clouds, reduced over the batch.

    Args:
        method, tol, reduction: as for `functional.earth_mover_distance`.
    """

    def __init__(
        self, method: str = "certified", tol: float = 0.01, reduction: str = "mean"
    ) -> None:
        super().__init__()
        check_options(method, tol, reduction)
        self.method = method
        self.tol = tol
        self.reduction = reduction

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        x_lengths: Tensor | None = None,
        y_lengths: Tensor | None = None,
    ) -> Tensor:
        """A scalar, or `[B]` without reduction, for clouds `[B, N, D]` and `[B, M, D]`."""
        return earth_mover_distance(
            x,
            y,
            method=self.method,
            tol=self.tol,
            reduction=self.reduction,
            x_lengths=x_lengths,
            y_lengths=y_lengths,
        )

    def extra_repr(self) -> str:
        return f"method={self.method!r}, tol={self.tol}, reduction={self.reduction!r}"
