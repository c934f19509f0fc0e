"""`mezzo tune`."""

import enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mezzo.cli.terminal import say
from mezzo.errors import UsageError


class Measure(enum.StrEnum):
    L2 = "l2"
    TOP = "top"


def tune(
    model: Annotated[str, Argument(metavar="MODEL", help="A run's folder, or a transformers model's name or folder.")],
    precision: Annotated[str, Option(metavar="P", help="The 16-bit preset to start from.")] = "bf16-true",
    tolerance: Annotated[float, Option(metavar="T", min=0, help="The error allowed against fp32.")] = 0.01,
    sample: Annotated[
        Path | None, Option("--input", metavar="FILE", help="Typical text. For a run, its data if that has moved.")
    ] = None,
    gradients: Annotated[bool, Option("--gradients", help="Tune for training: the loss and its gradients.")] = False,
    measure: Annotated[
        Measure, Option(help="l2: the output's relative error. top: the share of likeliest tokens that change.")
    ] = Measure.L2,
    device: Annotated[str, Option(metavar="D", help="cpu, cuda, cuda:1 or mps.")] = "auto",
    out: Annotated[Path, Option(metavar="FILE", help="The policy file to write.")] = Path("policy.json"),
) -> None:
    """Find the layers that must stay in fp32, and write their policy. Exits with 1 if the tolerance is missed."""
    if out.is_dir() or out.suffix.lower() != ".json":
        raise UsageError(f"--out takes the JSON file to write, not {out}. Try --out policy.json.")
    if gradients and measure is Measure.TOP:
        raise UsageError("--measure top compares predictions, and --gradients compares a loss. Leave one out.")

    import mezzo
    from mezzo.recipes import tuning
    from mezzo.recipes.folder import RunFolder
    from mezzo.recipes.runs import explain_memory_errors

    start, beside = mezzo.Policy.parse(precision), RunFolder(out.parent)
    if beside.manifest.exists() and out in beside.contents:
        raise UsageError(f"{out} belongs to the run. Choose another --out.")
    try:
        if out.exists():
            mezzo.Policy.parse(out)
    except UsageError:
        raise UsageError(f"{out} exists, and is no policy file. Choose another --out.") from None
    error = tuning.top_choice_error if measure is Measure.TOP else None
    with explain_memory_errors(), tuning.subject(model, sample, device, gradients) as subject:
        policy = mezzo.tune(
            subject.model, subject.runs, precision=start, tolerance=tolerance, gradients=gradients, error=error
        )
    policy.save(out)
    say(f"{policy}\nSaved in {out}. Use it as --precision {out}, or mezzo.Runtime({str(out)!r}).")
    raise typer.Exit(int(policy.tuning is not None and policy.tuning.error > tolerance))
