"""What a prediction returns: the numbers for each precision, which print as a table."""

import dataclasses
from collections.abc import Iterator, Mapping

from mezzo.tools.memory.sizes import format_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes. Each part is at its own largest, and they do not all peak at once, so `peak` is not their sum."""

    weights: int
    gradients: int
    optimizer_state: int
    ema: int
    cast_copies: int
    activations: int
    messages: int = 0
    """Under DDP, the gradients' buckets. Under FSDP, gathered weights and gradients on their way to other ranks."""
    peak: int
    trains: bool
    largest_batch: int | None = None
    """None if no budget was given, and 0 if not even one example fits."""


_COLUMNS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimiser",
    "ema": "average",
    "cast_copies": "cast copies",
    "activations": "activations",
    "messages": "messages",
    "peak": "peak",
}
_OPTIONAL = ("ema", "messages")


class Prediction(Mapping[str, Footprint]):
    """Maps each precision's name to its footprint. One that cannot run here is in the table only, with the reason."""

    def __init__(
        self, rows: Mapping[str, Footprint | str], parameters: int, batch: int, budget: int | None, ranks: str = ""
    ) -> None:
        self._ranks = ranks
        self._rows, self._parameters, self._batch, self._budget = rows, parameters, batch, budget
        self._footprints = {name: row for name, row in rows.items() if isinstance(row, Footprint)}

    def __getitem__(self, name: str) -> Footprint:
        return self._footprints[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._footprints)

    def __len__(self) -> int:
        return len(self._footprints)

    def __repr__(self) -> str:
        fields = [
            field for field in _COLUMNS if field not in _OPTIONAL or any(getattr(r, field) for r in self.values())
        ]
        headings = [_COLUMNS[field] for field in fields]
        cells = {name: [_cell(getattr(row, field)) for field in fields] for name, row in self.items()}
        if self._budget is not None:
            headings.append(f"batch in {format_size(self._budget)}")
            for name, row in self.items():
                cells[name].append(str(row.largest_batch or "none"))
        widths = [max(map(len, column)) for column in zip(headings, *cells.values(), strict=True)]

        def aligned(texts: list[str]) -> str:
            return "  ".join(text.rjust(width) for text, width in zip(texts, widths, strict=True))

        lines = {"precision": aligned(headings)}
        for name, found in self._rows.items():
            if isinstance(found, str):
                lines[name] = found
            else:
                lines[name] = aligned(cells[name]) + ("" if found.trains else "  inference")
        margin = max(map(len, lines))
        return "\n".join(
            [
                f"{self._parameters:,} parameters, a batch of {self._batch}{self._ranks}",
                *(f"{name:<{margin}}  {text}" for name, text in lines.items()),
                "Tensors only, on this CPU's routes. Leave room for the allocator, the libraries and a GPU's context.",
            ]
        )


def _cell(size: int) -> str:
    return format_size(size) if size else "-"
