"""This module lets the ranks of a group agree on an unused key prefix in a torch store.

A store outlives groups, failed attempts and torchrun's restarts, and its old keys hold dead
addresses. A counter would not stay equal on all ranks through those events. So rank 0 draws a
random prefix. Each other rank posts a random word, and accepts the prefix only from rank 0's answer
to that word, which cannot be left over from an earlier group.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any

from allreduce_bench.runtime.collective import Broken

_LONGEST_PAUSE = 0.05  # seconds between two looks at the store


def unused_part(store: Any, rank: int, size: int, timeout: float) -> Any:
    """Return a view of `store` under a new key prefix, which is the same on all ranks.

    All ranks must call this. Signal handlers can run while it waits. It raises Broken if it has
    waited `timeout` seconds for another rank.
    """
    import torch.distributed as dist

    store = dist.PrefixStore("arb", store)
    name = _ask(store, rank, timeout) if rank else _answer_all(store, size, timeout)
    return dist.PrefixStore(name, store)


def _ask(store: Any, rank: int, timeout: float) -> str:
    word = secrets.token_hex(8)
    store.set(f"word/{rank}", word)
    if not poll(lambda: store.check([f"answer/{word}"]), timeout):
        raise Broken(f"rank 0 did not join the group within the timeout of {timeout:g} s")
    name = store.get(f"answer/{word}").decode()
    store.set(f"{name}/heard/{rank}", "")
    return name


def _answer_all(store: Any, size: int, timeout: float) -> str:
    name = secrets.token_hex(8)
    # For each rank that has not yet confirmed the name, this holds the word last answered.
    answered = dict.fromkeys(range(1, size), b"")

    def answer_new_words() -> bool:
        for rank, last_word in list(answered.items()):
            if last_word and store.check([f"{name}/heard/{rank}"]):
                del answered[rank]
            elif store.check([f"word/{rank}"]) and (word := store.get(f"word/{rank}")) != last_word:
                store.set(f"answer/{word.decode()}", name)
                answered[rank] = word
        return not answered

    if not poll(answer_new_words, timeout):
        absent = min(answered)
        raise Broken(f"rank {absent} did not join the group within the timeout of {timeout:g} s")
    return name


def poll(is_done: Callable[[], bool], timeout: float) -> bool:
    """Call `is_done` until it is true or `timeout` seconds pass, and return whether it was true."""
    began = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - began) > timeout:
            return False
        time.sleep(min(0.0005 + waited / 10, _LONGEST_PAUSE))
    return True
