"""Fine-tune a language model with TRL's SFTTrainer, on bf16 weights that lose no update.

It needs trl, and downloads the model unless --model is a folder.

python examples/sft_trainer.py --precision bf16-true
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import mezzo

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--precision", default="bf16-true")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", default="runs/sft")
options = parser.parse_args()

paragraphs = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")})
data = Dataset.from_dict({"text": [text for text in paragraphs if len(text) > 200]})  # Python's language reference.
data = data.train_test_split(test_size=16, seed=0)

args = SFTConfig(
    options.out,
    max_steps=options.steps,
    max_length=64,
    per_device_train_batch_size=4,
    save_strategy="no",
    use_cpu=not torch.accelerator.is_available(),
)
model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = SFTTrainer(model, args, train_dataset=data["train"], eval_dataset=data["test"])
trainer = mezzo.Runtime(options.precision).prepare(trainer)  # The only line that differs.

before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"Held-out loss: {before:.4f} -> {trainer.evaluate()['eval_loss']:.4f}")
trainer.save_model()  # transformers loads this without mezzo.
