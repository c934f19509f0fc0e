"""`mezzo run`: one script on the chosen device and in the chosen precision, from start to end."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from mezzo.errors import MezzoError
from mezzo.tools.run import refusals
from mezzo.tools.run.table import Launch
from mezzo.tools.script.running import CannotStart, Script, exit_code


def run(script: Script, launch: Launch, say: Callable[[str], None]) -> int:
    """Return the script's own exit code. `say` is given the summary, after all that the script prints."""
    process = os.getpid()
    ending = None

    def conclude() -> None:
        with suppress(ValueError, OSError):  # The script may have closed its streams.
            sys.stdout.flush()
        with suppress(ValueError, OSError):
            if os.getpid() == process and not isinstance(ending, MezzoError):
                say(launch.summary())
        if isinstance(ending, KeyboardInterrupt) and script.owns_process and os.name == "posix":
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python too dies of the signal, so that a shell's loop stops.
            os.kill(os.getpid(), signal.SIGINT)

    with ExitStack() as stack:
        stack.callback(conclude)
        stack.enter_context(script.as_main())
        stack.enter_context(launch.applied())
        if script.owns_process:  # Handlers run last to first, so the script's own still run under the patches.
            atexit.register(stack.pop_all().close)
        try:
            script.run()
        except BaseException as error:
            ending = explained(error, launch)
        if isinstance(ending, MezzoError):
            raise ending from None
        return exit_code(ending)


def explained(error: BaseException, launch: Launch) -> BaseException:
    """mezzo's one-line error in place of the script's, if it ended on something that cannot be redirected."""
    if isinstance(error, CannotStart) or not launch.run.redirects:
        return error
    return refusals.explain(error, launch.run.device.type) or error
