"""Puts a primitive's PyTorch definition and its Numba version behind one `torch.library` operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Pullback = Callable[[Tensor, Sequence[bool]], Sequence[Tensor | None]]
"""Takes the output's gradient and which arguments want one; gives those of the leading arguments."""

_LIBRARY = torch.library.Library("slipwarp", "DEF")


def plain(tensor: Tensor) -> Tensor:
    """A MetaTensor without its metadata, whose bookkeeping would slow every later operation."""
    return tensor.as_subclass(Tensor) if type(tensor) is not Tensor else tensor


def precise(tensor: Tensor) -> Tensor:
    """A plain tensor in at least float32: half precision cannot hold coordinates or squared HU."""
    tensor = plain(tensor)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def has_bfloat16(device: torch.device) -> bool:
    """Whether convolutions in it are native. Emulated, they would be slower than in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def native_precision(device: torch.device) -> torch.autocast:
    """For inference: convolutions in bfloat16 where it is native. The primitives stay in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def define(
    schema: str, definition: Callable[..., Tensor], fast: Callable[..., tuple[Tensor, Pullback]]
) -> Callable[..., Tensor]:
    """Register `torch.ops.slipwarp.<name>`: `fast` for float32 on the CPU, `definition` for the rest."""
    name = _LIBRARY.define(schema)

    class Fast(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            ctx.save_for_backward(*(a for a in arguments if isinstance(a, Tensor)))
            output, ctx.pullback = fast(*(a.contiguous() if isinstance(a, Tensor) else a for a in arguments))
            return output

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            _ = ctx.saved_tensors  # Raises if an input was changed in place.
            gradients = ctx.pullback(upstream.contiguous(), ctx.needs_input_grad)
            return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    def anywhere(*arguments: Any) -> Tensor:
        with torch.autocast(arguments[0].device.type, enabled=False):
            return definition(*arguments)

    def on_cpu(*arguments: Any) -> Tensor:
        return Fast.apply(*arguments) if arguments[0].dtype == torch.float32 else anywhere(*arguments)

    _LIBRARY.impl(name, anywhere, "CompositeImplicitAutograd")
    _LIBRARY.impl(name, on_cpu, "CPU")
    _LIBRARY.impl(name, on_cpu, "AutogradCPU")
    operator = getattr(torch.ops.slipwarp, name).default

    def call(first: Tensor, *rest: Any) -> Tensor:
        first = precise(first)
        return operator(first, *(plain(a).to(first) if isinstance(a, Tensor) else a for a in rest))

    return call
