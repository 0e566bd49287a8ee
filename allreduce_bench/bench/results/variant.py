"""The `variant` column, which records exactly what ran. Rows are merged only if it is equal.

The `plan` column gives much the same facts in words, and may be reworded at any time. A `variant`
cell is compared with cells that later releases write, so its spelling must not change.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST = 100  # characters of choices; a replay may have hundreds, which are then hashed


@dataclass(frozen=True)
class Variant:
    """The facts about what ran that a row's other columns do not give.

    For a replay, each tuple may hold several values.
    """

    choices: tuple[str, ...]  # each algorithm that ran, with the values of its parameters
    plugins: tuple[str, ...] = ()  # the hashes of the users' files that hold those algorithms
    tile_bytes: tuple[int, ...] = ()  # where shared memory passes the vector in tiles
    components: tuple[str, ...] = ()  # the parts of the library that may take `vendor`'s call
    topology_file: str = ""  # the hash of the file's content
    cuda_graph: bool = False
    size_classes: tuple[int, ...] = ()  # the block sizes in bytes that the plans were made for
    replanned: bool = False  # whether a slow link or a late rank led to a new plan
    # The next three say how the calls were measured, where that changes their time.
    recover: bool = False  # --recover validates between all calls, and may change the library
    warmup: int | None = None  # as --warmup gave it; None for the adaptive default
    mpi_threads: bool = False  # another case needed MPI_THREAD_MULTIPLE, which slows every call

    @staticmethod
    def of_calls(calls: Sequence["Variant"]) -> "Variant":
        """Return the variant of a replay, given the variants of its calls."""
        return Variant(
            choices=tuple(sorted({choice for call in calls for choice in call.choices})),
            plugins=tuple(sorted({plugin for call in calls for plugin in call.plugins})),
            tile_bytes=tuple(sorted({tile for call in calls for tile in call.tile_bytes})),
            components=tuple(sorted({name for call in calls for name in call.components})),
            topology_file=calls[0].topology_file,
            size_classes=tuple(sorted({size for call in calls for size in call.size_classes})),
        )

    @property
    def cell(self) -> str:
        """Return the text that is stored in the `variant` column."""
        choices = "+".join(self.choices)
        facts = {
            "plugin": "+".join(self.plugins),
            "tile": "+".join(map(str, self.tile_bytes)),
            "components": "+".join(self.components),
            "topo": self.topology_file,
            "graph": "cuda" if self.cuda_graph else "",
            "class": "+".join(map(str, self.size_classes)),
            "replan": "yes" if self.replanned else "",
            "recover": "yes" if self.recover else "",
            "warmup": "" if self.warmup is None else str(self.warmup),
            "threads": "multiple" if self.mpi_threads else "",
        }
        words = [choices if len(choices) <= _LONGEST else f"choices={text_hash(choices)}"]
        return " ".join(words + [f"{name}={value}" for name, value in facts.items() if value])


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]
