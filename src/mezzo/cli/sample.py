"""`mezzo sample`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mezzo.cli.options import PRECISIONS, Device, Seed, Strategy, given
from mezzo.cli.terminal import say


def sample(
    run: Annotated[Path, Argument(metavar="DIR", help="A folder that `mezzo train` wrote.")],
    prompt: Annotated[str | None, Option(metavar="TEXT", help="The text to continue, or what to draw.")] = None,
    out: Annotated[
        Path | None, Option(metavar="PATH", help="The file to write. Pictures default to DIR/samples.")
    ] = None,
    precision: Annotated[str | None, Option(metavar="P", help=f"{PRECISIONS} Default: the run's.")] = None,
    device: Device = None,
    strategy: Strategy = None,
    seed: Seed = None,
    tokens: Annotated[int | None, Option(metavar="N", help="gpt: how many to generate. Default: 500.")] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="gpt, masked-diffusion: 0 always takes the likeliest token.")
    ] = None,
    top_k: Annotated[
        int | None, Option(metavar="K", help="gpt: draw from the K likeliest tokens, or all if 0. Default: 200.")
    ] = None,
    count: Annotated[int | None, Option(metavar="N", help="How many quizzes, images or clips.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Denoising steps. Default: the run's.")] = None,
    guidance: Annotated[
        float | None, Option(metavar="G", help="unet, video: how hard to follow the prompt. Default: the run's.")
    ] = None,
    sampler: Annotated[str | None, Option(metavar="NAME", help="unet: ddim or plms. Default: ddim.")] = None,
    offload: Annotated[
        bool, Option("--offload", help="unet, video: keep each model on the CPU outside its stage.")
    ] = False,
    data: Annotated[
        str | None, Option(metavar="PATH", help="masked-diffusion: ARC tasks to solve, as a file or folder.")
    ] = None,
) -> None:
    """Sample from a run's folder, in any precision."""
    from mezzo.recipes import samples

    flags = given(prompt=prompt, precision=precision, device=device, seed=seed, count=count, steps=steps, data=data)
    flags |= given(strategy=strategy, tokens=tokens, temperature=temperature, top_k=top_k)
    flags |= given(guidance=guidance, sampler=sampler, offload=offload or None)
    say(samples.sample(run, flags, out))
