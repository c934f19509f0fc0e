"""Train the diffusion recipes at their default settings, and print the quality that each reaches.

python -m benchmarks.learning.recipes --recipes unet --precisions bf16
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mezzo.recipes import RECIPES


def train(recipe, precision, steps):
    with tempfile.TemporaryDirectory() as run:
        flags = ["--precision", precision, "--out", run, *(["--steps", steps] if steps else [])]
        subprocess.run([sys.executable, "-m", "mezzo", "train", recipe, *flags], check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(run, "summary.json").read_text())["quality"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["masked-diffusion", "unet", "video"])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "bf16-true"])
    parser.add_argument("--steps", help="fewer than the recipe's own, for a trial")
    options = parser.parse_args()

    for recipe in options.recipes:
        for precision in options.precisions:
            started = time.perf_counter()
            quality = train(recipe, precision, options.steps)
            minutes = (time.perf_counter() - started) / 60
            print(f"{recipe:18}{precision:11}{minutes:5.1f} minutes  {quality['name']}: {quality['value']}", flush=True)


if __name__ == "__main__":
    main()
