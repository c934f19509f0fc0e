"""Changes to live objects that all happen, or are all taken back."""

import dataclasses
from collections.abc import Callable, Collection, Mapping

from mezzo.distributed.world import World, is_lost_peer
from mezzo.errors import MezzoError, UsageError, is_out_of_memory, is_shared, shared


@dataclasses.dataclass(frozen=True)
class Restore:
    """A checked change to one object. `undo` works even after an `apply` that stopped half-way."""

    apply: Callable[[], object]
    undo: Callable[[], object]


def apply_all(restores: Mapping[str, Restore], source: object, world: World) -> None:
    """If one rank fails, every rank takes its changes back."""
    begun: list[str] = []
    try:
        with world.together():
            for name, restore in restores.items():
                begun.append(name)
                restore.apply()
    except BaseException as error:
        stuck = [name for name in reversed(begun) if not _undo(restores[name])]
        if not (begun and is_about_the_state(error)):
            raise
        reason = describe(error)
        if stuck:
            reason += f" {listing(stuck)} also refused its own earlier state, so build it anew."
        refused = refusal(begun[-1], source, reason)
        raise shared(refused) if is_shared(error) else refused from error


def _undo(restore: Restore) -> bool:
    try:
        restore.undo()
    except Exception:
        return False
    return True


def is_about_the_state(error: BaseException) -> bool:
    """Whether a saved state can be to blame, and not the machine or the user's Ctrl-C."""
    return isinstance(error, Exception) and not (is_lost_peer(error) or is_out_of_memory(error))


def describe(error: BaseException) -> str:
    reason = " ".join(str(error).split())
    if isinstance(error, MezzoError):
        return reason
    return f"it raised {type(error).__name__}: {reason.rstrip('.')}. Build it as it was when saved."


def refusal(name: str, source: object, reason: object) -> UsageError:
    return UsageError(f"Cannot load {name!r} from {source}: {reason}")


def listing(names: Collection[str], limit: int = 5) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def check_same_names(saved: Collection[str], live: Collection[str], owner: str) -> None:
    """Refuse names that only one side has. `owner` says what the live side is."""
    missing = [name for name in live if name not in saved]
    extra = [name for name in saved if name not in live]
    sides = (("the checkpoint", missing), (owner, extra))
    problems = [f"{side} lacks {listing(names)}" for side, names in sides if names]
    if problems:
        raise UsageError(f"{', and '.join(problems)}. Build {owner} as it was when saved.")
