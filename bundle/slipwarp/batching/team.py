"""Shares a list between the processes that `torchrun` starts, on one machine or several."""

import json
import os
from collections.abc import Iterator
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist

Row = dict[str, Any]
_PATIENCE = timedelta(days=7)  # If a process dies, torchrun ends the others, so nobody waits in vain.
_BATCHES = count()


class Team:
    """Without `torchrun`, this process alone. With it, they meet in its key-value store."""

    def __init__(self) -> None:
        store: dist.Store = dist.HashStore()
        self.rank, self.size = 0, 1
        if dist.is_torchelastic_launched():
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_PATIENCE))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        self._store = dist.PrefixStore(f"slipwarp/{attempt}/{next(_BATCHES)}", store)

    def claim(self, total: int) -> Iterator[int]:
        """This process's share of range(total): one to begin with, then the next that is free, as it gets to it."""
        index = self.rank
        while index < total:
            yield index
            index = self.size + self._store.add("claimed", 1) - 1

    def gather(self, rows: dict[int, Row]) -> list[Row]:
        """The first process waits for all rows, and the others keep their own. In the list's order."""
        if self.rank:
            self._store.set(f"rows {self.rank}", json.dumps(list(rows.items())))
        else:
            for rank in range(1, self.size):
                rows = rows | dict(json.loads(self._store.get(f"rows {rank}")))
        return [rows[index] for index in sorted(rows)]
