"""The options that flash-attention's functions share, in the kernel's terms."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from kiln.torch._fp8_attention import Descales


class Options(NamedTuple):
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    top_left: bool = False
    # As in FlashAttention-3, they count only for keys in FP8.
    descales: Descales = Descales()

    def of_scores(self) -> dict[str, Any]:
        """None stands for an option that is left out."""
        left, right = (None if size < 0 else size for size in self.window_size)
        return {
            "slopes": self.alibi_slopes,
            "scale": self.softmax_scale,
            "softcap": self.softcap if self.softcap > 0 else None,
            "window_left": left,
            "window_right": right,
            "causal": self.causal,
            "top_left": self.top_left or None,
        }


def marked_as_original(lse: Tensor) -> Tensor:
    """It gives +inf to a row that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)
