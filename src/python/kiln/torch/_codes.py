"""A rule's 8-bit moments, to and from the bfloat16 in which a checkpoint holds them.

bfloat16 holds each code's value exactly, and unlike codes it means the same however it is sharded.
"""

import torch

from kiln._codes import decoder, encoder
from kiln.torch import _shards

DTYPES = (torch.int8, torch.uint8)


def decoded(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    decoder()(**_shards.localized({"codes": codes, "scales": scales, "values": values}))
    return values


def encoded(values: torch.Tensor, dtype: torch.dtype, scales: torch.Tensor) -> torch.Tensor:
    """The nearest codes to float32 values. It fills `scales`."""
    codes = torch.empty_like(values, dtype=dtype)
    encoder()(**_shards.localized({"values": values, "codes": codes, "scales": scales}))
    return codes
