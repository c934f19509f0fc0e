"""Draw a row of pictures from a diffusers pipeline with 16-bit weights and fp32 latents.

It needs diffusers, and downloads the model unless --model is a folder.

python examples/sample_diffusers_pipeline.py --precision fp16-true --out pictures.png
"""

import argparse

import torch
from diffusers import DDIMPipeline
from diffusers.utils import make_image_grid

import mezzo

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="google/ddpm-cifar10-32", help="a name on the hub, or a folder")
parser.add_argument("--precision", default="bf16-true")
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--pictures", type=int, default=4)
parser.add_argument("--out", default="pictures.png")
args = parser.parse_args()

rt = mezzo.Runtime(args.precision)
pipeline = rt.prepare(DDIMPipeline.from_pretrained(args.model))
print(rt)

# The noise is drawn in fp32 under every preset, so one seed gives nearly the same pictures in all of them.
generator = torch.Generator().manual_seed(0)
pictures = pipeline(batch_size=args.pictures, num_inference_steps=args.steps, generator=generator).images
make_image_grid(pictures, rows=1, cols=len(pictures)).save(args.out)
print(f"Wrote {args.out}")
