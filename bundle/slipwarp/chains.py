"""Chains of results, as they are typed on the command line."""

from collections.abc import Sequence

from slipwarp.errors import InputError

THEN = "then"


def split_chains(words: Sequence[str]) -> list[list[str]]:
    """a then b c -> [[a, b], [c]]."""
    chains: list[list[str]] = []
    for before, word, after in zip([None, *words], words, [*words[1:], None], strict=False):
        if word == THEN:
            if before in (None, THEN) or after is None:
                raise InputError(f"'{THEN}' belongs between two results. Write ./{THEN} for a folder of that name.")
        elif before == THEN:
            chains[-1].append(word)
        else:
            chains.append([word])
    return chains
