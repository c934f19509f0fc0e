"""Kill a random rank of a sharded run at random moments, and check what is left each time. Linux only.

python -m benchmarks.ranks.kills --kills 20
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import mezzo
from mezzo.recipes.folder import RunFolder
from mezzo.recipes.gpt import build_model
from mezzo.recipes.gpt.settings import GPTSettings
from mezzo.recipes.gpt.vocabulary import from_json
from mezzo.recipes.loop import adamw

SETTINGS = """
strategy = "fsdp"
precision = "bf16-true"
device = "cpu"
batch_size = 2
dropout = 0.1
checkpoint_every = 1
eval_every = 100000
eval_tokens = 1000
"""
STEPS_A_KILL = 8


def launch(run, steps, restarts):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (config := run.with_suffix(".toml")).write_text(SETTINGS)
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --max-restarts {restarts} --master-port {port}".split()
    train = ["-m", "mezzo", "train", "gpt", "--config", config, "--out", run, "--steps", str(steps), "--resume"]
    return subprocess.Popen([sys.executable, *torchrun, *train], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def read(run):
    """The checkpoint's step and weights. Loading checks every byte of them and of the optimiser's state."""
    rt = mezzo.Runtime("bf16-true", "cpu")
    model = build_model(settings := GPTSettings(), from_json(RunFolder(run).read_manifest().assets))
    model, optimizer = rt.prepare(model, adamw(model, settings))
    return rt.load(run / "checkpoint", model=model, optimizer=optimizer)["progress"]["step"], model.state_dict()


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def is_saving(run):
    return len(list(run.glob("checkpoint/*.safetensors"))) > 2  # Each rank has one in a checkpoint at rest.


def kill_once(torchrun, run, chance):
    """Return whether a save was under way, how long the other rank lived on, and whether a saved step was lost."""
    manifest = run / "checkpoint" / "mezzo-manifest.json"
    seen = manifest.exists() and manifest.read_bytes()
    while (manifest.exists() and manifest.read_bytes()) == seen:  # Until this attempt has saved once.
        if torchrun.poll() is not None:
            sys.exit("The run ended before its last kill.")
        time.sleep(0.01)
    time.sleep(chance.uniform(0, 0.5))
    workers = list(map(int, Path(f"/proc/{torchrun.pid}/task/{torchrun.pid}/children").read_text().split()))
    if chance.random() < 0.5:  # Writing is a small part of a step, so half of the kills wait for it.
        while not is_saving(run) and torchrun.poll() is None:
            time.sleep(0.001)
    complete = (run / "metrics.jsonl").read_bytes().count(b"\n") - 1  # A step is logged before it is saved.
    os.kill(chance.choice(workers), signal.SIGKILL)
    killed, saving = time.monotonic(), is_saving(run)
    while any(map(is_running, workers)):
        time.sleep(0.01)
    lived = time.monotonic() - killed
    return saving, lived, read(run)[0] < complete


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    kills, chance = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        disturbed, straight = Path(folder, "disturbed"), Path(folder, "straight")
        with launch(disturbed, STEPS_A_KILL * kills, restarts=kills) as torchrun:
            try:
                outcomes = [kill_once(torchrun, disturbed, chance) for _ in range(kills)]
                torchrun.wait()
            finally:
                torchrun.terminate()
        launch(straight, STEPS_A_KILL * kills, restarts=1).wait()
        saving, lived, lost = zip(*outcomes, strict=True)
        print(f"{kills} kills, {sum(saving)} while shards were being written. Checkpoints lost: {sum(lost)}.")
        print(f"The other rank was gone after at most {max(lived):.1f} s.")
        step, weights = read(disturbed)
        straight_step, reference = read(straight)
        differing = sum(int((weights[name] != reference[name]).sum()) for name in reference)
        print(f"At step {step}, {differing} weights differ from an undisturbed run's at step {straight_step}.")


if __name__ == "__main__":
    main()
