"""A verdict in words and cells, for the terminal and the page alike."""

import textwrap

from mezzo.errors import one_line
from mezzo.tools.compare.verdict import Row, Verdict
from mezzo.tools.memory.sizes import format_size

HEADINGS = ("precision", "step", "speed", "peak memory", "final loss", "from fp32", "")
_LABEL_WIDTH, _LINE_WIDTH = 40, 110


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def cells(row: Row, verdict: Verdict) -> list[str]:
    """The figures of a run that finished."""
    run = row.run
    return [
        "-" if run.step_seconds is None else f"{1000 * run.step_seconds:,.{2 if run.step_seconds < 0.01 else 1}f} ms",
        "-" if row.speedup is None else f"{row.speedup:.2f}x",
        "-" if run.peak_bytes is None else format_size(run.peak_bytes),
        f"{run.final_loss:#.5g}",
        "-" if row.distance is None or row is verdict.rows[0] else f"{row.distance:+.2g}",
    ]


def standing(row: Row, verdict: Verdict) -> str:
    if row is verdict.rows[0]:
        return "reference"
    return {True: "within spread", False: "outside spread", None: "not judged"}[row.within_spread]


def remarks(row: Row) -> list[str]:
    return ["emulated"] * row.run.emulated + [f"{row.run.skipped_steps} skipped"] * bool(row.run.skipped_steps)


def yardstick(verdict: Verdict) -> str:
    finals = ", ".join(
        f"{run.final_loss:#.5g}" if run.finished else f"none ({run.status})" for run in verdict.yardstick
    )
    spread = "" if verdict.spread is None else f": a spread of {verdict.spread:.2g}"
    return f"fp32's final loss on each seed is {finals}{spread}."


def extent(verdict: Verdict, device: str) -> str:
    steps = max(len(row.run.losses) for row in verdict.rows)
    return f"{steps:,} step{'' if steps == 1 else 's'} on {device}"


def as_text(verdict: Verdict, title: str, device: str) -> str:
    labels = [shortened(one_line(row.label), _LABEL_WIDTH) for row in verdict.rows]
    figures = [cells(row, verdict) for row in verdict.rows if row.run.finished]
    widths = [max(map(len, column)) for column in zip(HEADINGS[1:-1], *figures, strict=True)]
    margin = max(map(len, [HEADINGS[0], *labels]))

    def aligned(texts: list[str]) -> str:
        return "  ".join(text.rjust(width) for text, width in zip(texts, widths, strict=True))

    lines = [f"{one_line(title)}: {extent(verdict, device)}", f"{HEADINGS[0]:<{margin}}  {aligned([*HEADINGS[1:-1]])}"]
    for label, row in zip(labels, verdict.rows, strict=True):
        if row.run.finished:
            text = f"{aligned(cells(row, verdict))}  {', '.join([standing(row, verdict), *remarks(row)])}"
        else:
            text = f"{row.run.status}: {shortened(one_line(row.run.detail), 300)}"
        lines.append(f"{label:<{margin}}  {text}")
    choice = f"Recommended: {one_line(verdict.best.label)}." if verdict.best else "No recommendation."
    advice = textwrap.wrap(f"{choice} {verdict.reason}", _LINE_WIDTH, break_on_hyphens=False, break_long_words=False)
    return "\n".join([*lines, "", yardstick(verdict), *advice])
