"""A kernel call as a torch operator, with the registrations that torch's own operators have."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from kiln._errors import Error
from kiln._imports import when_imported
from kiln.torch import _batching, _plain_call  # noqa: F401  # A saved program may need its operators.
from kiln.torch._batching import Split
from kiln.torch._distributed import is_distributed, on_shards
from kiln.torch._memo import PLAIN_TYPES, plain_tensors

_library: Any = torch.library.Library("kiln", "FRAGMENT")  # type: ignore[no-untyped-call]

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
# True of meta, batched and functional tensors too, and of any tensor under a dispatch mode.
_is_subclass_like = torch._C._dispatch_isTensorSubclassLike


def needs_operator(*tensors: Tensor) -> bool:
    """Whether torch is tracing or transforming, or a tensor's memory does not hold its values.

    Otherwise torch's dispatcher would only cost time.
    """
    if torch.compiler.is_compiling():
        return True
    return plain_tensors(tensors) is None and needs_operator_untouched(*tensors)


def needs_operator_untouched(*tensors: Tensor) -> bool:
    """The same, but slower. It takes no tensor's address, which copy-on-write counts as a write."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    ):
        return True
    for x in tensors:
        if type(x) not in PLAIN_TYPES or _is_subclass_like(x) or x.is_neg() or x._is_zerotensor():
            return True
    return False


def no_forward_mode(caller: str) -> Error:
    return Error(f"{caller}: it has no forward-mode derivative")


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As torch casts the operands of a matrix product."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(
        x.to(dtype) if x.dtype != dtype and x.is_floating_point() and x.itemsize < 8 else x
        for x in tensors
    )


def of_one_dtype(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Autocast, except that a caller who chose one 16-bit dtype keeps it."""
    dtype = tensors[0].dtype
    for x in tensors:
        if x.dtype != dtype:
            return autocast(*tensors)
    return autocast(*tensors) if dtype == torch.float32 else tensors


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What torch must know of an operator. The functions take its inputs, unless they say."""

    # Makes the outputs, and reads no element.
    empty: Callable[..., Any]
    # (ctx, inputs, outputs) and (ctx, *gradients), as in torch.autograd.Function.
    save: Callable[..., None] | None = None
    gradients: Callable[..., tuple[Any, ...]] | None = None
    # For each axis of the inputs along which the work is independent, how it divides.
    splits: Callable[..., dict[int, Split]] | None = None
    flops: Callable[..., int] | None = None
    # The position of the input that seeds random numbers.
    seed: int | None = None
    # How many of the first inputs autocast acts on.
    operands: int = 0
    # The host decides the result, which the replay of a CUDA graph would not ask it to.
    reads_on_host: bool = False


class Operator:
    """kiln::`name`, which writes no input. Its errors speak of `caller`."""

    def __init__(
        self, caller: str, name: str, schema: str, run: Callable[..., Any], rules: Rules
    ) -> None:
        self._caller, self._run, self._rules = caller, run, rules
        self._returns_list = schema.endswith("[]")
        tags = [torch.Tag.pt2_compliant_tag]
        # torch 2.5 lacks this tag.
        if rules.reads_on_host and hasattr(torch.Tag, "cudagraph_unsafe"):
            tags.append(torch.Tag.cudagraph_unsafe)
        _library.define(name + schema, tags=tags)
        packet = getattr(torch.ops.kiln, name)
        self._overload = packet.default
        self._apply = self._autograd_function(name, self._dispatched_forward)
        self._apply_directly = self._autograd_function(name, self._direct_forward)

        kernels: dict[str, Callable[..., Any]] = {
            "CompositeExplicitAutograd": torch.no_grad()(run),
            "Autograd": self._record,
            "FuncTorchBatched": functools.partial(
                _batching.under_vmap, self._overload, self._over_batch
            ),
            "Batched": functools.partial(_batching.for_batched_gradients, self._over_batch),
        }
        if rules.operands:
            kernels |= dict.fromkeys(("AutocastCPU", "AutocastCUDA"), self._under_autocast)
        for key, kernel in kernels.items():
            # torch sets an attribute on the function, which a method cannot take.
            hidden = _disable_dynamo(functools.partial(kernel))
            _library.impl(name, hidden, key, with_keyset=key == "Autograd")
        torch.library.register_fake(self._overload, rules.empty, lib=_library)

        if (flops := rules.flops) is not None:

            def count(counter: ModuleType) -> None:
                counter.register_flop_formula(packet, get_raw=True)(
                    lambda *inputs, out_val: flops(*inputs)
                )

            # That module imports Triton.
            when_imported("torch.utils.flop_counter", count)

    def __call__(self, *inputs: Any) -> Any:
        for x in inputs:
            if is_distributed(x):
                rules = self._rules
                return on_shards(
                    self._caller, self._overload, inputs, self._splits(inputs), rules.seed
                )
        return self._overload(*inputs)

    def call_eagerly(self, inputs: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        """A call that skips the dispatcher where it can.

        `inputs` have the schema's types, autocast acts on none, and `tensors` are those among them.
        """
        if needs_operator(*tensors) or forward_ad._current_level >= 0:
            return self(*inputs)
        if torch.is_grad_enabled():
            for x in tensors:
                if x.requires_grad:
                    outputs = self._apply_directly(*inputs)
                    return list(outputs) if self._returns_list else outputs
        return self._run(*inputs)

    def _splits(self, inputs: tuple[Any, ...]) -> dict[int, Split]:
        return {} if self._rules.splits is None else self._rules.splits(*inputs)

    def _over_batch(self, size: int, is_stacked: tuple[Any, ...], inputs: tuple[Any, ...]) -> Any:
        seed = self._rules.seed
        # An item's random numbers must not depend on its position in the batch.
        is_random = seed is not None and inputs[seed] is not None
        split = None if is_random else self._splits(inputs).get(0)
        return _batching.over_batch(self._overload, split, size, is_stacked, inputs)

    def _under_autocast(self, *inputs: Any) -> Any:
        """For a graph that was traced without it."""
        count = self._rules.operands
        operands = of_one_dtype(*inputs[:count])
        with torch.autocast(operands[0].device.type, enabled=False):
            return self._overload(*operands, *inputs[count:])

    def _below_autograd(self, keys: Any, inputs: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self._overload.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

    def _record(self, keys: Any, *inputs: Any) -> Any:
        """Records the call for one level of torch.func, as the autograd of an ATen operator does.

        torch.library.register_autograd would refuse torch.func.grad, and take tangents for 0.
        """
        records = torch.is_grad_enabled()
        is_needed = records and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        if not is_needed and forward_ad._current_level < 0:
            return self._below_autograd(keys, inputs)
        with enable_single_level_autograd_function():
            outputs = self._apply(*inputs, (keys, records))
        return list(outputs) if self._returns_list else outputs

    def _dispatched_forward(self, ctx: Any, *inputs: Any) -> Any:
        inputs, (keys, records) = inputs[:-1], inputs[-1]
        # A Function turns both modes off, but the levels further out must still record.
        is_nested = torch._C._are_functorch_transforms_active()
        tangents: AbstractContextManager[None] = (
            forward_ad._set_fwd_grad_enabled(True) if is_nested else nullcontext()
        )
        with torch.set_grad_enabled(is_nested and records), tangents:
            outputs = self._below_autograd(keys, inputs)
        return self._saved(ctx, inputs, outputs)

    def _direct_forward(self, ctx: Any, *inputs: Any) -> Any:
        return self._saved(ctx, inputs, self._run(*inputs))

    def _saved(self, ctx: Any, inputs: tuple[Any, ...], outputs: Any) -> Any:
        if self._rules.save is not None:
            self._rules.save(ctx, inputs, outputs)
        return tuple(outputs) if self._returns_list else outputs

    def _autograd_function(self, name: str, forward: Callable[..., Any]) -> Any:
        """Its `apply`, without the Python layer that hands a call to torch.func."""
        rules = self._rules

        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            if rules.gradients is None:
                raise Error(f"{self._caller}: its gradients have no gradient of their own")
            results = rules.gradients(ctx, *gradients)
            return *results, *[None] * (len(ctx.needs_input_grad) - len(results))

        def jvp(ctx: Any, *tangents: Any) -> None:
            raise no_forward_mode(self._caller)

        methods = {"forward": forward, "backward": backward, "jvp": jvp}
        members = {key: staticmethod(method) for key, method in methods.items()}
        function: Any = type(f"kiln_{name}", (torch.autograd.Function,), members)
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]
