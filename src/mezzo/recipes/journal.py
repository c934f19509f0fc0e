"""What a run writes after each step."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mezzo.recipes.folder import RunFolder, finite
from mezzo.recipes.plot import LossPlot
from mezzo.recipes.recipe import Evaluation


class Journal:
    """One JSON line a step, appended to those of the first `kept_steps` steps, and their plot."""

    def __init__(self, folder: RunFolder, kept_steps: int, title: str) -> None:
        folder.path.mkdir(exist_ok=True)
        self._file, self._plot = folder.metrics.open("a+b"), LossPlot(folder.plot, folder.metrics, title)
        # Lines past the checkpoint are about to be written again, and a kill may have torn the last.
        self._file.seek(0)
        kept_bytes = 0
        with suppress(ValueError, LookupError, TypeError):
            for line in self._file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > kept_steps:
                    break
                kept_bytes += len(line)
        self._file.truncate(kept_bytes)

    def record(self, row: Mapping[str, Any], evaluation: Evaluation | None, *, durably: bool, last: bool) -> None:
        self._file.write(
            json.dumps(finite({**row, "val_loss": evaluation.loss} if evaluation else row)).encode() + b"\n"
        )
        self._file.flush()
        if durably:
            os.fsync(self._file.fileno())
        if evaluation or last:
            self._plot.refresh(last=last)

    def close(self) -> None:
        self._file.close()
