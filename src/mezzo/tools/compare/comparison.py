"""What `mezzo.compare` returns."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mezzo import files
from mezzo.errors import UsageError
from mezzo.policy import Policy
from mezzo.tools.compare import page, table
from mezzo.tools.compare.records import Run
from mezzo.tools.compare.verdict import Entry, Row, judge

FILE_VERSION = 1


class Comparison:
    """Prints as a table, with the recommendation and its reason."""

    def __init__(self, title: str, device: str, entries: Sequence[Entry], yardstick: Sequence[Run]) -> None:
        self._title, self._device, self._verdict = title, device, judge(entries, yardstick)

    @property
    def recommended(self) -> Policy | None:
        """The policy to give to `Runtime`, or None if fp32 did not finish on two seeds."""
        return self._verdict.best.policy if self._verdict.best else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page if `path` ends in .html, and JSON otherwise."""
        if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
            raise UsageError(f"save takes the file to write, not {path!r}. Try compare.json or compare.html.")
        if Path(path).suffix.lower() in (".html", ".htm"):
            files.write_text(Path(path), page.render(self._verdict, self._title, self._device))
        else:
            files.write_text(Path(path), json.dumps(self._fields(), indent=1, allow_nan=False) + "\n")

    def __repr__(self) -> str:
        return table.as_text(self._verdict, self._title, self._device)

    def _fields(self) -> dict[str, Any]:
        verdict = self._verdict
        return {
            "version": FILE_VERSION,
            "name": self._title,
            "device": self._device,
            "recommended": verdict.best.label if verdict.best else None,
            "reason": verdict.reason,
            "spread": verdict.spread,
            "presets": [_row_fields(row) for row in verdict.rows],
            "fp32_seeds": [_run_fields(run) for run in verdict.yardstick],
        }


def _row_fields(row: Row) -> dict[str, Any]:
    return {
        "precision": row.label,
        "preset": row.policy.name,
        "keep_fp32": row.policy.keep_fp32,
        "emulated": row.run.emulated,
        "speedup": row.speedup,
        "distance": row.distance,
        "within_spread": row.within_spread,
        **_run_fields(row.run),
        "layers": [dataclasses.asdict(layer) for layer in row.run.layers],
    }


def _run_fields(run: Run) -> dict[str, Any]:
    return {
        "seed": run.seed,
        "status": run.status,
        "detail": run.detail,
        "step_seconds": run.step_seconds,
        "peak_bytes": run.peak_bytes,
        "skipped_steps": run.skipped_steps,
        "final_loss": run.final_loss if run.finished else None,
        "losses": [loss if math.isfinite(loss) else None for loss in run.losses],
    }
