"""Puts a primitive's PyTorch definition and its fast versions behind one `torch.library` operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from slipwarp.kernels.constants import placed
from slipwarp.kernels.gpu import has_triton
from slipwarp.kernels.scripting import scripted_as

Pullback = Callable[[Tensor, Sequence[bool]], Sequence[Tensor | None]]
"""Takes the output's gradient and which arguments want one; gives those of the leading arguments."""

Fast = Callable[..., tuple[Tensor, Pullback]]

_LIBRARY = torch.library.Library("slipwarp", "DEF")


def plain(tensor: Tensor) -> Tensor:
    """A MetaTensor without its metadata, whose bookkeeping would slow every later operation."""
    return tensor.as_subclass(Tensor) if type(tensor) is not Tensor else tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


@scripted_as(_widened)
def precise(tensor: Tensor) -> Tensor:
    """A plain tensor in at least float32: half precision cannot hold coordinates or squared HU."""
    return _widened(plain(tensor))


def has_bfloat16(device: torch.device) -> bool:
    """Whether convolutions in it are native. Emulated, they would be slower than in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def native_precision(device: torch.device) -> torch.autocast:
    """For inference: convolutions in bfloat16 where it is native. The primitives stay in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def define(schema: str, definition: Callable[..., Tensor], cpu: Fast, gpu: Fast | None = None) -> Callable[..., Tensor]:
    """Register `torch.ops.slipwarp.<name>`: `cpu` and `gpu` for float32, and `definition` for the rest."""
    name = _LIBRARY.define(schema)

    class FastKernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            ctx.save_for_backward(*(a for a in arguments if isinstance(a, Tensor)))
            fast = gpu if gpu and arguments[0].is_cuda else cpu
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

    def fastest(first: Tensor, *rest: Any) -> Tensor:
        usable = first.dtype == torch.float32 and (first.is_cpu or has_triton(first.device))
        return FastKernel.apply(first, *rest) if usable else anywhere(first, *rest)

    _LIBRARY.impl(name, anywhere, "CompositeImplicitAutograd")
    for device in ("CPU", "CUDA") if gpu else ("CPU",):
        _LIBRARY.impl(name, fastest, device)
        _LIBRARY.impl(name, fastest, f"Autograd{device}")
    operator = getattr(torch.ops.slipwarp, name).default

    @scripted_as(definition)
    def call(first: Tensor, *rest: Any) -> Tensor:
        first = precise(first)
        arguments = first, *(placed(plain(a), first) if isinstance(a, Tensor) else a for a in rest)
        # A trace, too, must hold only PyTorch's own operators.
        return anywhere(*arguments) if torch.jit.is_tracing() else operator(*arguments)

    return call
