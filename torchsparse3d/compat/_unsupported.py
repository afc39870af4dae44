"""Names that model code imports, often without using them, and that we do not implement."""

from typing import Any, NoReturn

from torch import nn


def refuse(name: str, advice: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not supported by torchsparse3d.compat: {advice}")


def unsupported(name: str, advice: str) -> Any:
    """A stand-in that can be imported, registered and subclassed, and raises when it is called."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        refuse(name, advice)

    return type(name, (nn.Module,), {"__init__": __init__, "__doc__": f"Not supported: {advice}."})
