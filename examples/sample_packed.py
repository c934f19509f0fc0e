"""Load a language model straight into 4 bits, save it packed, load that, and continue a prompt.

It needs transformers, and downloads the model unless --model is a folder.

python examples/sample_packed.py --precision int8 --prompt "The capital of France is"
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mezzo

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--precision", default="int4")
parser.add_argument("--out", type=Path, default="runs/packed")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--tokens", type=int, default=20)
args = parser.parse_args()

files = ["config.json", "model*.safetensors*"]
folder = args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=files)
rt = mezzo.Runtime(args.precision)


def load(weights: str | Path) -> torch.nn.Module:
    with torch.device("meta"):  # The model has shapes, and takes no memory.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return rt.prepare(model.eval(), weights=weights)


def size(path: str | Path) -> int:
    return sum(file.stat().st_size for file in Path(path).glob("*.safetensors"))


rt.save(args.out, model=load(folder))  # Each matrix is packed before the next is read.
print(f"The files went from {size(folder):,} to {size(args.out):,} bytes.")

model = load(args.out)  # The codes are read as they are.
tokenizer = AutoTokenizer.from_pretrained(args.model)
inputs = tokenizer(args.prompt, return_tensors="pt").to(rt.device)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0]))
