"""Running the rows in turn. Each is shown and written as it comes, so that a crash loses none before it."""

import functools
import json
import platform
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

import torch

from mezzo import files, hardware
from mezzo.errors import muted
from mezzo.policy import PRESETS
from mezzo.tools.check import presets, routes, speed
from mezzo.tools.check.rows import Outcome, Row, Status, failure

VERSION = 1
_PACKAGES = ("mezzo", "triton", "torchao", "numba")


def check(request: str, path: Path | None, say: Callable[[str], None]) -> int:
    """Return the exit code."""
    device = hardware.find_device(request)
    machine = _machine(device)
    rows: list[Row] = []

    def write(is_complete: bool) -> None:
        if path is not None:
            report = {"version": VERSION, **machine, "complete": is_complete, "rows": [row.as_json() for row in rows]}
            files.write_text(path, json.dumps(report, indent=2) + "\n")

    write(is_complete=False)
    say(f"{device}: {hardware.device_name(device)}, with torch {torch.__version__}")
    with muted():  # The rows say what the notices would.
        for section, title, outcomes in _sections(device):
            say(f"\n{title}")
            for name, outcome in outcomes:
                rows.append(Row(section, name, outcome))
                say(str(rows[-1]))
                write(is_complete=False)
    write(is_complete=True)

    counts = Counter(row.outcome.status for row in rows)
    failed = [f"{row.name} ({row.section})" for row in rows if row.has_failed]
    verdict = f"{len(failed)} FAILED: {'; '.join(failed)}" if failed else "none failed"
    say(f"\n{counts[Status.OK]} ok, {counts[Status.SKIPPED]} skipped, {verdict}.")
    return int(bool(failed))


def _sections(device: torch.device) -> Iterator[tuple[str, str, Iterator[tuple[str, Outcome]]]]:
    policies = [policy for policy in PRESETS.values() if not policy.candidates]
    of_routes = {route.name: route.check for route in routes.ROUTES}
    of_presets = {policy.name: functools.partial(presets.check, policy) for policy in policies}
    yield "route", "Routes, against their references", _each(of_routes, device)
    yield "preset", "Presets, against float64", _each(of_presets, device)
    size = speed.size_for(device)
    baseline = f"{hardware.Format.of(speed.autocast_dtype(device))} autocast with fused AdamW"
    workload = f"a transformer of width {size.width} and depth {size.layers}, on {size.batch * size.tokens} tokens"
    yield "speed", f"Speed against {baseline} (quartiles): {workload}", speed.measure(policies, device)


def _each(
    checks: Mapping[str, Callable[[torch.device], Outcome]], device: torch.device
) -> Iterator[tuple[str, Outcome]]:
    for name, run in checks.items():
        try:
            outcome = run(device)
        except Exception as error:
            outcome = failure(error)
        yield name, outcome


def _machine(device: torch.device) -> dict[str, object]:
    versions = {name: _installed_version(name) for name in _PACKAGES}
    return {
        "device": str(device),
        "device_name": hardware.device_name(device),
        "native_formats": sorted(hardware.native_formats(device)),
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__), **versions},
        "workload": vars(speed.size_for(device)),
    }


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
