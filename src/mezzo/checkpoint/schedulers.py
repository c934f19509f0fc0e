"""PyTorch's schedulers load by merging a dict into their attributes, which checks nothing and removes nothing."""

from collections.abc import Iterator

from torch.optim.lr_scheduler import LRScheduler

from mezzo._torch.state_dicts import SCHEDULER_PROGRESS, inner_schedulers
from mezzo.checkpoint import settings
from mezzo.checkpoint.restore import Restore


def guarded(restore: Restore, target: object) -> Restore:
    """`restore`, which also checks and takes back what it does to the schedulers in `target`."""
    earlier = [(scheduler, dict(vars(scheduler))) for scheduler in _within(target)]

    def apply() -> None:
        restore.apply()
        for scheduler, attributes in earlier:
            kind = type(scheduler)
            arguments = settings.arguments_of(kind)
            if arguments:
                # Not sized, since a run may add a parameter group after it has made the scheduler.
                settings.check(vars(scheduler), attributes, arguments | SCHEDULER_PROGRESS, kind.__name__, sized=False)

    def undo() -> None:
        # First, since a loaded attribute may hide a method or an inner scheduler.
        for scheduler, attributes in earlier:
            vars(scheduler).clear()
            vars(scheduler).update(attributes)
        restore.undo()

    return Restore(apply, undo)


def _within(target: object) -> Iterator[LRScheduler]:
    """The target itself, or those that it lists, as an updater and `SequentialLR` do."""
    if isinstance(target, LRScheduler):
        yield target
    for inner in inner_schedulers(target):
        yield from _within(inner)
