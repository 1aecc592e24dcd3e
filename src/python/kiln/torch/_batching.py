"""An operator over a batch that its kernel knows nothing of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from kiln._errors import ArgumentError

# How deeply torch lets the batches of `is_grads_batched` nest.
_LEVELS = 64
_FUNCTORCH_BATCHED = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)

# `over_batch`, with its first two arguments given.
Rule = Callable[[int, tuple[Any, ...], tuple[Any, ...]], Any]


class Split(NamedTuple):
    """The positions of the inputs that have an axis, and where each output has it.

    The first of those inputs gives its size, and the others may have size 1.
    """

    inputs: tuple[int, ...]
    output_axes: tuple[int, ...]


def over_batch(
    operator: Callable[..., Any],
    split: Split | None,
    size: int,
    is_stacked: tuple[Any, ...],
    inputs: tuple[Any, ...],
) -> Any:
    """The outputs of `size` calls, stacked. Some inputs are stacks too, of an item for each.

    With the `split` of the kernel's own batch, those calls may be one.
    """
    if split is None or any(
        any(tree_leaves(flags)) for i, flags in enumerate(is_stacked) if i not in split.inputs
    ):
        results = [operator(*_item(inputs, is_stacked, index)) for index in range(size)]
        return tree_map(lambda *items: torch.stack(items), *results)

    stacks = {
        i: inputs[i] if is_stacked[i] else inputs[i].unsqueeze(0)
        for i in split.inputs
        if inputs[i] is not None
    }
    batch = stacks[split.inputs[0]].shape[1]
    joined = list(inputs)
    for i, x in stacks.items():
        joined[i] = x.expand(size, batch, *x.shape[2:]).reshape(size * batch, *x.shape[2:])
    return tree_map(lambda y: y.view(size, batch, *y.shape[1:]), operator(*joined))


def _item(inputs: tuple[Any, ...], is_stacked: tuple[Any, ...], index: int) -> Any:
    return tree_map(lambda x, is_stack: x.select(0, index) if is_stack else x, inputs, is_stacked)


def under_vmap(operator: Callable[..., Any], rule: Rule, *inputs: Any) -> Any:
    """As ATen's batching rules do it. torch 2.5's register_vmap hides the call from autograd."""
    functorch = torch._C._functorch
    level = functorch.current_level()
    with torch._C._ExcludeDispatchKeyGuard(_FUNCTORCH_BATCHED):
        stacks = {}
        for x in tree_leaves(inputs):
            if isinstance(x, Tensor):
                stack, axis = functorch._unwrap_batched(x, level)
                if axis is not None:
                    stacks[id(x)] = stack.movedim(axis, 0)
        if not stacks:
            return operator(*inputs)
        outputs = _on_stacks(rule, inputs, stacks)
        return tree_map_only(Tensor, lambda y: functorch._add_batch_dim(y, 0, level), outputs)


def for_batched_gradients(rule: Rule, *inputs: Any) -> Any:
    """`is_grads_batched` uses torch's older vmap, whose own fallback takes no lists of tensors."""
    batched = [
        x
        for x in tree_leaves(inputs)
        if isinstance(x, Tensor) and torch._C._functorch.is_legacy_batchedtensor(x)
    ]
    for level in reversed(range(1, _LEVELS)):
        # torch does not tell a tensor's levels, but expands it to the given size if it lacks one.
        stacks = {id(x): torch._remove_batch_dim(x, level, 0, 0) for x in batched}
        stacks = {key: stack for key, stack in stacks.items() if len(stack)}
        if stacks:
            break
    else:
        raise ArgumentError("a batch of gradients cannot be empty")
    outputs = _on_stacks(rule, inputs, stacks)
    return tree_map_only(Tensor, lambda y: torch._add_batch_dim(y, 0, level), outputs)


def _on_stacks(rule: Rule, inputs: tuple[Any, ...], stacks: dict[int, Tensor]) -> Any:
    """`stacks` has the items of each batched input, under that input's id."""
    is_stacked = tree_map(lambda x: id(x) in stacks, inputs)
    unwrapped = tree_map(lambda x: stacks.get(id(x), x), inputs)
    return rule(len(next(iter(stacks.values()))), is_stacked, unwrapped)
