"""The pinned models under the names that people type, with what is known of them before a download."""

from dataclasses import dataclass

from dspark.runtime.lockfile import Lockfile
from dspark.runtime.models.cleanup import is_part_of
from dspark.runtime.models.inventory import Stored


@dataclass(frozen=True)
class Offer:
    name: str
    has_draft: bool
    download_bytes: int
    licence: str


def offer(lock: Lockfile, name: str) -> Offer:
    """`name` is a pair's or a checkpoint's."""
    pair = lock.pairs.get(name)
    parts = [part for part in ((pair.target, pair.draft) if pair else (name,)) if part in lock.checkpoints]
    licences = dict.fromkeys(lock.checkpoints[part].licence or "no licence stated" for part in parts)
    return Offer(name, bool(pair), sum(lock.sizes[part] for part in parts), "; the draft: ".join(licences))


def offers(lock: Lockfile) -> list[Offer]:
    """The pairs, then the checkpoints that no pair runs as they are."""
    halves = {name for pair in lock.pairs.values() for name in (pair.draft, pair.unquantized)}
    halves |= {pair.target for pair in lock.pairs.values() if not pair.quantize}
    return [offer(lock, name) for name in (*lock.pairs, *lock.checkpoints) if name not in halves]


def typed_names(lock: Lockfile, item: Stored, stored: list[Stored]) -> list[str]:
    """The pairs that use the item, or else its own name. A draft alone does not put a pair on the list."""

    def has_target(name: str) -> bool:
        pair = lock.pairs[name]
        targets = [each for each in stored if each.name != pair.draft and is_part_of(lock, name, each)]
        # Until it is quantized, the download may as well be for the model that has the checkpoint's name.
        return any(pair.quantize in (None, each.kind) for each in targets)

    return [name for name in lock.pairs if is_part_of(lock, name, item) and has_target(name)] or [item.name]
