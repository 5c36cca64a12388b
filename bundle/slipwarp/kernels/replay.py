"""A loss and its gradient, over and over. On a GPU, launching its many small kernels would take most of the time."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_LATEST = threading.local()
_RECORDING = threading.Lock()


def can_replay(*losses: nn.Module | None) -> bool:
    """Ours never wait for the GPU. Of other modules that is not known, and recording one that does is an error."""
    modules = (module for loss in losses if loss is not None for module in loss.modules())
    return all(type(module).__module__.startswith(("slipwarp.", "torch.nn.modules.container")) for module in modules)


class Differentiated:
    """Called with a point, gives the loss and its gradient there, which hold until the next call.

    With `replay` and on a GPU, the second call is recorded as a CUDA graph, which later calls launch as one.
    """

    def __init__(self, loss: Callable[[Tensor], Tensor], replay: bool) -> None:
        self.loss, self.replay = loss, replay
        self.point: Tensor | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        if not (self.replay and point.is_cuda):
            return self._evaluate(point)
        if self.point is None:  # This call compiles kernels and copies constants.
            self.point, outputs = torch.empty_like(point), self._evaluate(point)
            # A graph needs this call's memory a second time, and cannot free any while it is recorded.
            self.replay = torch.cuda.mem_get_info(point.device)[0] > torch.cuda.memory_reserved(point.device)
            return outputs
        self.point.copy_(point)
        with torch.cuda.device(point.device):
            self.graph = self.graph or self._record(self.point)
            self.graph.replay()
        return self.outputs

    def _evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        leaf = point.detach().requires_grad_()
        value = self.loss(leaf)
        return value.detach(), torch.autograd.grad(value, leaf)[0]

    def _record(self, point: Tensor) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would empty the allocator's cache. Here each graph takes over the last one's memory.
        stream, last = vars(_LATEST).get(str(point.device)) or (torch.cuda.Stream(), None)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with _undisturbed(), torch.cuda.stream(stream):
            graph.capture_begin(pool=last and last.pool(), capture_error_mode="thread_local")
            try:
                self.outputs = self._evaluate(point)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        vars(_LATEST)[str(point.device)] = stream, graph
        return graph


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A process can record one graph at a time, and freeing an old one meanwhile spoils the recording."""
    with _RECORDING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
