"""Score `mezzo doctor` on a folder of cases.

python -m benchmarks.doctor.cases FOLDER [NAME ...]

Each case is a folder with faulty.py, healthy.py, and a case.json that lists the acceptable `kinds` and `lines`. A case
is caught if one of the first three errors or warnings has such a kind and line. Any on healthy.py is a false alarm.
Each script runs as main.py, alone in an empty folder: once plainly, and once under the doctor, whose output must match.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from mezzo.cli import main as mezzo
from mezzo.tools.script.running import Script, exit_code


def run(script, examined):
    """In a process of its own: what the script prints, the report as text, its faults, and the seconds taken."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(script, Path(folder, "main.py"))
        os.chdir(folder)
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            sys.stdout, sys.stderr, start = out, err, time.process_time()
            if examined:
                mezzo(["doctor", "--json", "report.json", "main.py"])
            else:
                run_plainly(Script("main.py"))
            seconds = time.process_time() - start
            out.seek(0), err.seek(0)
            findings = json.loads(Path("report.json").read_text())["findings"] if examined else []
            return out.read(), err.read(), [f for f in findings if f["severity"] != "note"], seconds


def run_plainly(script):
    with script.as_main():
        try:
            script.run()
        except Exception as error:
            exit_code(error)


def is_caught(faults, case):
    in_script = [fault for fault in faults[:3] if Path(fault["file"]).name == "main.py"]
    return any(fault["kind"] in case["kinds"] and fault["line"] in case["lines"] for fault in in_script)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only the cases whose names start with one of these")
    parser.add_argument("--show", action="store_true", help="print the report of each miss and false alarm")
    parser.add_argument("--show-all", action="store_true", help="print every report")
    options = parser.parse_args()
    folders = sorted(path.parent.absolute() for path in options.folder.glob("*/case.json"))
    folders = [folder for folder in folders if folder.name.startswith(tuple(options.names) or "")]
    if not folders:
        sys.exit(f"{options.folder} holds no such case.")

    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "mezzo.tools.doctor.command"])
    caught = alarms = changed = 0
    with context.Pool(maxtasksperchild=1) as pool:
        jobs = [(script, examined) for script in ("faulty.py", "healthy.py") for examined in (True, False)]
        runs = [[pool.apply_async(run, (folder / script, examined)) for script, examined in jobs] for folder in folders]
        for folder, futures in zip(folders, runs, strict=True):
            faulty, plain_faulty, healthy, plain_healthy = (future.get() for future in futures)
            case = json.loads((folder / "case.json").read_text())
            hit, alarm = is_caught(faulty[2], case), bool(healthy[2])
            differs = (faulty[0], healthy[0]) != (plain_faulty[0], plain_healthy[0])
            caught, alarms, changed = caught + hit, alarms + alarm, changed + differs
            remarks = ["caught" if hit else "not caught", *["false alarm"] * alarm, *["output changed"] * differs]
            found = ", ".join(f"{fault['kind']}:{fault['line']}" for fault in faulty[2])
            print(f"{folder.name:24}{faulty[3]:5.1f} s  {', '.join(remarks):10} {found}", flush=True)
            for wrong, (_, report, _, _) in ((not hit, faulty), (alarm, healthy)):
                if options.show_all or (options.show and wrong) or "Could not examine" in report:
                    print(report)
    print(f"\n{caught} of {len(folders)} caught, {alarms} false alarms, {changed} with changed output")


if __name__ == "__main__":
    main()
