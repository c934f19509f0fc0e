"""One report from the processes that torchrun starts on a machine.

They meet through files in torchrun's own folder, since the script may have destroyed its process group, or broken
it. torchrun kills every rank once one fails, so a rank that ends well and early exits with 0, and the last one speaks.
"""

import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any

from filelock import FileLock

from mezzo import files
from mezzo.tools.doctor.findings import SEVERITIES, Excerpt, Finding
from mezzo.tools.doctor.fixes import Fix
from mezzo.tools.doctor.report import Report

_GRACE_SECONDS = 5


def json_path(path: Path) -> Path:
    """Each machine after the first writes a file of its own."""
    machine = os.environ.get("GROUP_RANK", "0")
    return path if machine == "0" else path.with_stem(f"{path.stem}-machine{machine}")


def merged(own: Report, failed: bool) -> Report | None:
    """The report of all ranks so far, or None if it is another rank's to give."""
    ranks, error_file = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    if (
        ranks == 1
        or not (folder := Path(error_file).parent.parent).is_dir()
        or not error_file
        or error_file == os.devnull
    ):
        return own
    rank = int(os.environ["RANK"])
    findings = [dataclasses.asdict(finding) for finding in own.findings]
    entry = {"rank": rank, "findings": findings, "notices": own._notices, "ops": own._ops, "steps": own._steps}
    files.write_text(folder / f"doctor-{rank}.json", json.dumps(entry))
    deadline = time.monotonic() + _GRACE_SECONDS * failed
    while len(list(folder.glob("doctor-*.json"))) < ranks and time.monotonic() < deadline:
        time.sleep(0.05)
    with FileLock(folder / "doctor.lock"):
        entries = [json.loads(path.read_text()) for path in folder.glob("doctor-*.json")]
        if len(entries) < ranks and not failed:
            return None
        report, given = _merge(sorted(entries, key=lambda entry: entry["rank"]), ranks), folder / "doctor-given.txt"
        # After a failure the other ranks end one by one, and speak again only if they have found more.
        content = repr([(finding.kind, finding.file, finding.line) for finding in report.findings])
        if given.exists() and given.read_text() == content:
            return None
        given.write_text(content)
        return report


def _merge(entries: list[dict[str, Any]], ranks: int) -> Report:
    found: dict[object, Finding] = {}
    for entry in entries:
        for finding in map(_finding, entry["findings"]):
            key = finding.kind, finding.file, finding.line, finding._excerpts
            first = found.get(key, finding)
            found[key] = dataclasses.replace(first, _ranks=(*first._ranks, entry["rank"]))
    findings = [f if len(f._ranks) < ranks else dataclasses.replace(f, _ranks=()) for f in found.values()]
    notices = [*dict.fromkeys(notice for entry in entries for notice in entry["notices"])]
    notices.append(f"This covers {len(entries)} of this machine's {ranks} ranks.")
    report = Report()
    findings.sort(key=lambda finding: finding.severity == SEVERITIES[-1])
    report.fill(findings, notices, sum(entry["ops"] for entry in entries), max(entry["steps"] for entry in entries))
    return report


def _finding(fields: dict[str, Any]) -> Finding:
    excerpts = tuple(Excerpt(**excerpt | {"columns": tuple(excerpt["columns"])}) for excerpt in fields["_excerpts"])
    parts: dict[str, Any] = {
        "_fix": Fix(**fields["_fix"]),
        "_excerpts": excerpts,
        "_modules": tuple(fields["_modules"]),
        "_ranks": (),
    }
    return Finding(**fields | parts)
