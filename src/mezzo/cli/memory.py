"""`mezzo memory`."""

from typing import Annotated

from typer import Option

from mezzo.cli.options import PRECISIONS, Config, Data, RecipeName, Strategy, given
from mezzo.cli.terminal import say


def memory(
    recipe: RecipeName,
    data: Data = None,
    precision: Annotated[
        list[str] | None, Option(metavar="P", help=f"{PRECISIONS} May be repeated. Default: every preset.")
    ] = None,
    config: Config = None,
    fit: Annotated[
        str | None, Option(metavar="SIZE", help="Also find the largest batch that fits in, say, 24GiB.")
    ] = None,
    strategy: Strategy = None,
    ranks: Annotated[int, Option(metavar="N", help="How many processes. The figures are each one's.")] = 1,
) -> None:
    """Predict a recipe's memory in each preset, without allocating it."""
    from mezzo.recipes import sizing
    from mezzo.tools.memory.sizes import parse_size

    budget = None if fit is None else parse_size(fit)
    say(sizing.size(recipe, config, given(data=data, strategy=strategy), precision or (), budget, ranks))
