"""Continue a prompt through a transformers pipeline with 16-bit weights.

It needs transformers, and downloads the model unless --model is a folder.

python examples/transformers_pipeline.py --precision fp16-true --prompt "The capital of France is"
"""

import argparse

from transformers import pipeline

import mezzo

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--precision", default="bf16-true")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--tokens", type=int, default=20)
args = parser.parse_args()

rt = mezzo.Runtime(args.precision)
generator = rt.prepare(pipeline("text-generation", model=args.model))
print(rt)
print(f"The weights take {generator.model.get_memory_footprint():,} bytes.")
print(generator(args.prompt, max_new_tokens=args.tokens, do_sample=False)[0]["generated_text"])
