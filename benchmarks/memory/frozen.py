"""Peak resident memory, from Linux, of a process that loads a language model and samples from it.

Each contender has a process of its own, and the peak is that of the whole process, with its imports. A first process
for each preset fills the cache of compiled kernels, and writes the checkpoint. The model is built in bf16.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import memory

PROMPT = "The best way to learn a language is"


def sample(folder, precision, route, tokens, save_to=None):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    before = memory.peak()
    if route is None:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if precision is not None:
        import mezzo

        rt = mezzo.Runtime(precision, "cpu")
        rt.prepare(model, weights=route)
    loaded = memory.peak()
    model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    parts = [part for p in model.parameters() for part in ((p.codes, p.scales) if hasattr(p, "codes") else (p,))]
    sizes = before, sum(part.nbytes for part in parts), loaded, memory.peak()
    if save_to is not None:
        rt.save(save_to, model=model)
    return sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--presets", nargs="+", default=["int8", "int4"])
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    folder = options.model
    if not Path(folder).is_dir():
        from huggingface_hub import snapshot_download

        folder = snapshot_download(folder, allow_patterns=["config.json", "*token*.json", "model*.safetensors*"])

    def row(name, precision, route):
        sizes = memory.in_new_process(sample, folder, precision, route, options.tokens)
        print(f"{name:28}" + "".join(f"{size / 2**20:16.0f}" for size in sizes))

    print(f"{'MiB':28}" + "".join(f"{title:>16}" for title in ("imports", "weights", "peak of loading", "peak")))
    row("plain bf16", None, None)
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as checkpoint:
            memory.in_new_process(sample, folder, preset, folder, 2, checkpoint)
            row(f"{preset}, from_pretrained", preset, None)
            row(f"{preset}, weights=folder", preset, folder)
            row(f"{preset}, weights=checkpoint", preset, checkpoint)


if __name__ == "__main__":
    main()
