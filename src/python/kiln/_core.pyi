import os
from collections.abc import Callable
from typing import Any, TypedDict, final, type_check_only

@type_check_only
class Parameter(TypedDict):
    name: str
    type: str  # A dtype or a type variable.
    axes: list[str | int | None]  # A dimension, a size, or None for an axis that may repeat.
    optional_axes: int  # How many of the first a tensor may lack.
    is_tensor: bool
    is_constant: bool
    is_per_member: bool
    is_erased: bool
    is_read: bool
    is_written: bool
    is_optional: bool
    default: int | float | None

@type_check_only
class Tuning(TypedDict):
    settings: str
    seconds: float
    default_seconds: float

@final
class Kernel:
    _label: str  # `_reference`, in a form that torch.compile can guard.
    def __call__(self, *args: object, **kwargs: object) -> None: ...
    def tune(self, *args: object, **kwargs: object) -> Tuning: ...
    def __copy__(self) -> Kernel: ...
    def __deepcopy__(self, memo: object, /) -> Kernel: ...
    def _call_each(self, *calls: dict[str, Any]) -> None: ...
    def _derivative(self) -> Kernel: ...
    @property
    def _name(self) -> str: ...
    @property
    def _reference(self) -> str: ...
    @property
    def _parameters(self) -> list[Parameter]: ...

@final
class Memo:
    def __init__(
        self,
        otherwise: Callable[..., Any],
        tensor_types: tuple[type, ...],
        detours: tuple[Callable[[], object], ...],  # If one gives a true value, nothing is known.
        settings: tuple[Callable[[], object], ...],  # Their results are among a call's facts.
        gpu_settings: tuple[Callable[[], object], ...],  # So are theirs, with a tensor on a GPU.
        /,
    ) -> None: ...
    def __call__(self, *arguments: object) -> Any: ...
    def known(self, arguments: tuple[object, ...], /) -> Callable[..., Any] | None: ...
    def tensors_of(self, arguments: tuple[object, ...], /) -> tuple[Any, ...] | None: ...
    # It does nothing unless `tensors` are those among the arguments, in their order.
    def remember(
        self,
        arguments: tuple[object, ...],
        tensors: tuple[Any, ...],
        function: Callable[..., Any],
        /,
    ) -> None: ...

@final
class Replay:
    @staticmethod
    def of(
        kernel: Kernel,
        arguments: dict[str, Any],
        inputs: tuple[Any, ...],
        outputs: tuple[Any, ...],
        allocate: Callable[..., Any],
        layouts: tuple[tuple[Any, ...], ...],
        /,
    ) -> Replay | None: ...
    def __call__(self, *inputs: object) -> tuple[Any, ...]: ...

def show_call(function: Callable[..., None], /) -> None: ...
def kernel(name: str, /) -> Kernel: ...
def load(path: str | os.PathLike[str], name: str, /) -> Kernel: ...
def parse(text: str, name: str, /) -> Kernel: ...
def configure(
    settings: dict[str, bytes | str], paths: list[bytes] | None, in_memory: list[bytes], /
) -> None: ...
def stats() -> dict[str, int]: ...
def check() -> None: ...
def version() -> str: ...

_Table = tuple[list[int], bytearray]  # A shape, and its int32 values.

def tables_for_attention(capsule: object, block: int, /) -> tuple[_Table, _Table]: ...
def tables_for_stored_blocks(
    capsule: object, block: int, transposed: bool, /
) -> tuple[_Table, _Table]: ...

@final
class SparseRule:
    def live_blocks(
        self, size: int, head: int, sampler: Callable[[int, int], list[int]], /
    ) -> bytearray: ...
    @staticmethod
    def dense() -> SparseRule: ...
    @staticmethod
    def fixed(
        local: int, global_: int, patterns: int, unidirectional: bool, global_rows: bool, /
    ) -> SparseRule: ...
    @staticmethod
    def variable(
        random: int,
        windows: list[int],
        starts: list[int],
        ends: list[int] | None,
        unidirectional: bool,
        global_rows: bool,
        /,
    ) -> SparseRule: ...
    @staticmethod
    def big_bird(random: int, window: int, global_: int, unidirectional: bool, /) -> SparseRule: ...
    @staticmethod
    def longformer(
        window: int, starts: list[int], ends: list[int] | None, unidirectional: bool, /
    ) -> SparseRule: ...
    @staticmethod
    def sliding_window(window: int, unidirectional: bool, /) -> SparseRule: ...

@final
class Node: ...

def make_node(name: str, settings: dict[str, object], inner: list[Node | str], /) -> Node: ...
def compose(
    rule: Node, usage: dict[str, bool], /
) -> tuple[
    list[str],
    list[tuple[Any, ...]],
    list[tuple[Any, ...]],
    list[int],
    dict[str, float],
    dict[str, int],
    list[tuple[str, int, str]],
    Callable[..., tuple[Any, ...]],
]: ...
def nesting(rule: Node, /) -> tuple[Any, ...]: ...
def xla_handler(is_for_gpu: bool, /) -> object: ...
def xla_attribute(kernel: Kernel, /) -> str: ...
def xla_check(
    kernel: Kernel,
    sources: list[int],
    numbers: list[float],
    operands: list[tuple[str, tuple[int, ...]]],
    results: list[tuple[str, tuple[int, ...]]],
    /,
) -> None: ...
