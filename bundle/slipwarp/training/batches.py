"""Deals the stream of samples out to steps and processes."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, default_collate

from slipwarp.errors import InputError
from slipwarp.training.processes import process_count, rank
from slipwarp.training.samples import Sample, Samples


class Batches(Iterator[list[Sample]]):
    """This process's samples for each step, as a list of equal parts: one, or one a sample if their shapes differ."""

    def __init__(self, samples: Samples, steps: range, size: int, workers: int, pinned: bool) -> None:
        count, own = process_count(), rank()
        indices = (list(range((step * count + own) * size, (step * count + own + 1) * size)) for step in steps)
        loader = DataLoader(
            samples,
            batch_sampler=indices,
            num_workers=workers,
            # Samples are aligned by autograd, which on a machine with a GPU refuses to run in a fork of its user.
            multiprocessing_context="spawn" if workers and torch.cuda.is_available() else None,
            collate_fn=_parts,
            pin_memory=pinned,
            generator=torch.Generator(),  # Keeps the loader from drawing on the global one.
        )
        self._batches = iter(loader)

    def __next__(self) -> list[Sample]:
        try:
            return next(self._batches)
        except InputError as error:  # From a worker, its message comes at the end of a traceback.
            raise InputError(str(error).rpartition("InputError: ")[2].strip()) from error

    def close(self) -> None:
        """Ends the workers, and frees the scans that they hold."""
        del self._batches


def _parts(samples: list[Sample]) -> list[Sample]:
    alike = all(value.shape == samples[0][key].shape for sample in samples for key, value in sample.items())
    return [default_collate(samples)] if alike else [default_collate([sample]) for sample in samples]
