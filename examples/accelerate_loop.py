"""Train a small Llama in an Accelerate loop, with one line for the precision. Run it again to train on from its save.

    python examples/accelerate_loop.py --precision bf16-true
    accelerate launch --num-processes 2 examples/accelerate_loop.py

It learns to continue counting sequences, so it needs no download. It needs transformers and accelerate.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import mezzo

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--precision", default="bf16-true")
parser.add_argument("--out", type=Path, default=Path("runs/counting"))
args = parser.parse_args()

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
config = LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
sequences = (torch.randint(64, (128, 1)) + torch.arange(16)) % 64
loader = DataLoader(sequences, batch_size=8)

model, optimizer = mezzo.Runtime(args.precision, accelerator.device).prepare(model, optimizer)  # The one line.
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if args.out.exists():
    accelerator.load_state(args.out)

losses = []
for tokens in loader:
    with accelerator.accumulate(model):
        loss = model(tokens, labels=tokens).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.detach())

accelerator.print(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
accelerator.save_state(args.out)
accelerator.end_training()
