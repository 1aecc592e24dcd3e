"""A parameter's count of steps: a float32, as in torch, that optim.kiln's `next_counter` advances.

From 2^24 on, where a float32 cannot gain 1, each step moves it to the next float. A checkpoint
holds the count itself.
"""

import torch

_LAST_WHOLE = 2**24
_BITS_OF_LAST_WHOLE = 0x4B800000
_BITS_OF_CYCLE, _CYCLE = 0x7F000000, 2**23


def counter_at(steps: float, device: torch.device) -> torch.Tensor:
    if steps <= _LAST_WHOLE:
        return torch.tensor(steps, dtype=torch.float32, device=device)
    bits = _BITS_OF_LAST_WHOLE + int(steps) - _LAST_WHOLE
    if bits > _BITS_OF_CYCLE:
        bits = _BITS_OF_CYCLE + (bits - _BITS_OF_CYCLE) % _CYCLE
    return torch.tensor(bits, dtype=torch.int32, device=device).view(torch.float32)


def saved_count(counter: torch.Tensor) -> torch.Tensor:
    """The counter itself while that is its count, and a float64 after. It waits for the GPU."""
    if counter <= _LAST_WHOLE:
        return counter
    return (counter.view(torch.int32) - _BITS_OF_LAST_WHOLE + _LAST_WHOLE).double()
