"""The command line: parsing and printing, nothing else."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

import typer

from mezzo.cli.commands import app
from mezzo.cli.terminal import leads, showing_notices, warn
from mezzo.errors import MezzoError, UsageError, is_shared


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: 0 done, 1 the job failed, 2 wrong usage or input."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        with showing_notices():
            return app(arguments or ["--help"], prog_name="mezzo", standalone_mode=False, obj=argv is None) or 0
    except typer.TyperException as error:
        if leads():
            warn(f"error: {error.format_message()} See --help.")
        return 2
    except (MezzoError, OSError) as error:
        if leads() or not is_shared(error):
            warn(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except RuntimeError as error:
        from mezzo.distributed.world import is_lost_peer

        if not is_lost_peer(error):
            raise
        warn("error: Another process has died or stopped answering. Add --resume to go on from the last checkpoint.")
        if argv is None:
            # gloo's threads may still be failing other messages, and one that calls a finalising Python aborts it.
            with suppress(OSError):
                sys.stderr.flush()
                sys.stdout.flush()
            os._exit(1)
        return 1
