"""The names under which people know the floating-point dtypes."""

from bngraph.errors import OptionError

_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def float_dtype(given: object, option: str = "the dtype") -> str:
    """The full name of a dtype that is given by any name, or as a framework's own object."""
    name = str(getattr(given, "__name__", given)).removeprefix("torch.").lower()
    name = (_ALIASES | {"half": "float16"}).get(name, name)
    if name not in _ALIASES.values():
        raise OptionError(f"{option} must be one of {', '.join(_ALIASES.values())}, not {given!r}")
    return name
