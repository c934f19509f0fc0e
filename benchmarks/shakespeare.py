"""Train the gpt recipe at its default settings in each precision, and print the validation loss.

python benchmarks/shakespeare.py PATH/tinyshakespeare.txt
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the text to train on")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "fp16"])
    options = parser.parse_args()
    print(f"{'precision':10}{'validation loss':>16}{'seconds':>9}")
    for precision in options.precisions:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            flags = ["--data", options.data, "--precision", precision, "--out", run]
            done = subprocess.run(
                [sys.executable, "-m", "mezzo", "train", "gpt", *flags], capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stderr)
            summary = json.loads((run / "summary.json").read_text())
        print(f"{precision:10}{summary['val_loss']:16.4f}{summary['seconds']:9.0f}", flush=True)


if __name__ == "__main__":
    main()
