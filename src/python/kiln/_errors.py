class Error(RuntimeError):
    """The base of everything that Kiln raises. The message names the cause."""

    __module__ = "kiln"


class ArgumentError(Error, TypeError, ValueError):
    """A call does not fit the kernel's parameters. Nothing has been written."""

    __module__ = "kiln"


class CompileError(Error):
    """Kernel text is wrong, or a compiler is missing or has failed."""

    __module__ = "kiln"


class DeviceError(Error):
    """The driver or a device is missing or has failed."""

    __module__ = "kiln"
