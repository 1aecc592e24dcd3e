"""The forms that optax takes for Muon's `ns_coeffs`."""

from typing import Any

from kiln._errors import ArgumentError

_NAMED = {
    "standard": (3.4445, -4.775, 2.0315),
    "dion": (
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def steps_of(given: Any, steps: int) -> dict[str, Any]:
    """The settings that src/optim takes: three numbers for every step, or three for each."""
    try:
        items = list(_NAMED[given] if isinstance(given, str) else given)
        is_one_step = getattr(items[0], "ndim", None) == 0 or not hasattr(items[0], "__len__")
        rows: list[Any] = [items] if is_one_step else items
        numbers = tuple(float(x) for a, b, c in rows for x in (a, b, c))
    except (KeyError, IndexError, TypeError, ValueError):
        numbers = None
    if numbers is None:
        raise ArgumentError(
            "muon: argument 'ns_coeffs' must be three numbers, three for each step, or one of "
            f"{[*_NAMED]}, but got {given!r}"
        )
    return {"ns_coeffs": numbers, "ns_steps": steps if is_one_step or len(rows) > 1 else 1}
