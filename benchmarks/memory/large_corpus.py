"""Peak resident memory of `mezzo train gpt` on a large text file."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics


def write_corpus(path, size):
    # Over 256 distinct characters make every token two bytes, the costly case for mostly ASCII text.
    chunk = ("".join(topics.values()) + "".join(map(chr, range(0x400, 0x500)))).encode()
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(chunk)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.txt")
        write_corpus(corpus, args.gigabytes * 1e9)
        flags = ["--data", corpus, "--out", Path(scratch, "run"), "--steps", str(args.steps), "--device", "cpu"]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mezzo", "train", "gpt", *flags], check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - started

    # macOS counts in bytes and Linux in kibibytes.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{args.gigabytes:g} GB of text, {args.steps} steps: {peak / 1e9:.2f} GB at the peak, {seconds:.0f} s")


if __name__ == "__main__":
    main()
