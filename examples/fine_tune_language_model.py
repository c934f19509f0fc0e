"""Fine-tune a transformers language model on a text for a few steps, then continue a prompt.

It needs transformers, and downloads the model unless --model is a folder.

python examples/fine_tune_language_model.py --precision bf16-true
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mezzo

# B batch, T tokens.
BATCH, CONTEXT = 4, 64

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
parser.add_argument("--precision", default="bf16-true")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--prompt", default="The return statement")
args = parser.parse_args()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8") if args.text else " ".join(" ".join(topics.values()).split())
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < 2 * BATCH * CONTEXT:
    parser.error(f"The text has {len(tokens)} tokens. Give one of at least {2 * BATCH * CONTEXT}.")
windows = tokens.unfold(0, CONTEXT, CONTEXT)
held_out, training = windows[torch.randperm(len(windows))].tensor_split([BATCH])

rt = mezzo.Runtime(args.precision)
model = AutoModelForCausalLM.from_pretrained(args.model)
model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
print(rt)


def loss_on(tokens_BT: torch.Tensor) -> torch.Tensor:
    tokens_BT = tokens_BT.to(rt.device)
    return model(tokens_BT, labels=tokens_BT).loss  # The model carries its policy, so this needs no autocast.


@torch.no_grad()
def held_out_loss() -> float:
    model.eval()
    return loss_on(held_out).item()


before = held_out_loss()
model.train()
for _ in range(args.steps):
    loss_on(training[torch.randint(len(training), (BATCH,))]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(f"Held-out loss: {before:.3f} -> {held_out_loss():.3f}")

prompt = tokenizer(args.prompt, return_tensors="pt").to(rt.device)
continued_BT = model.generate(**prompt, max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(continued_BT[0]))
