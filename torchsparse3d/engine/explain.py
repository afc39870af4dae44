"""`explain`: which layers of a model ran together in its last call."""

import itertools

from torch import nn

from .recorder import reports

_Program = tuple[list[tuple[str, int]], object]


def explain(model: nn.Module) -> str:
    """Tells which layers ran together in the last call of a model, and what ended each program.

    Args:
        model: a module that has been called. Without `optimize`, only its containers run programs.

    Returns:
        A paragraph for each program, with a line for each convolution and the steps after it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    names = {}
    for name, layer in reversed(list(model.named_modules())):
        own = itertools.chain(layer.parameters(False), layer.buffers(False))
        names.update({id(tensor): name for tensor in own})
    programs = [program for program in _programs_of(model) if program[0]]
    if not programs:
        return "No layers ran as a program. Call the model first, after `optimize(model)`."
    return "\n\n".join(_describe(i, program, names) for i, program in enumerate(programs, 1))


def _programs_of(model: nn.Module) -> list[_Program]:
    own, is_whole = reports.get(model, ([], False))
    children = () if is_whole else model.children()
    return own + [program for child in children for program in _programs_of(child)]


def _describe(number: int, program: _Program, names: dict[int, str]) -> str:
    steps, reason = program
    lines: list[list[str]] = []
    for kind, tensor_id in steps:
        if not lines or kind in ("convolution", "cat"):
            lines.append([])
        lines[-1].append(f"{kind} {names.get(tensor_id, '')}".rstrip())
    listed = [f"  {', '.join(line)}" for line in lines]
    return "\n".join([f"Program {number}:", *listed, f"  ended by {_reason(reason)}"])


def _reason(reason: object) -> str:
    if isinstance(reason, str):
        return reason
    name = getattr(reason, "__name__", repr(reason))
    if name in ("__get__", "__set__"):  # of a tensor's property
        return f"Tensor.{getattr(getattr(reason, '__self__', None), '__name__', name)}"
    return f"a call of {name}"
