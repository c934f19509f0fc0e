"""The table of commands. Each imports what it needs when it runs, so that --help loads no torch."""

import typer

from mezzo.cli.compare import compare
from mezzo.cli.info import info
from mezzo.cli.memory import memory
from mezzo.cli.sample import sample
from mezzo.cli.scripts import doctor, run
from mezzo.cli.train import train
from mezzo.cli.tune import tune

_REST_IS_THE_SCRIPTS = {"allow_interspersed_args": False}

app = typer.Typer(
    help="Low precision for PyTorch that you can switch on and trust.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(info)
app.command()(train)
app.command()(sample)
app.command()(memory)
app.command(context_settings=_REST_IS_THE_SCRIPTS)(run)
app.command(context_settings=_REST_IS_THE_SCRIPTS)(doctor)
app.command()(tune)
app.command()(compare)
