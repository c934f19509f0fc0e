"""Tune two pretrained models on some text, and judge each policy on other text.

python -m benchmarks.accuracy.tuning
"""

from pathlib import Path

import torch
import transformers

import mezzo
from mezzo.tools.tune.trials import relative_error

DOCS = Path(__file__).parents[2] / "docs"
LICENCE = Path(__file__).parents[2] / "LICENSE"


def windows(name, text, count, length=128):
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return list(torch.tensor(ids).unfold(0, length, length)[:count, None])


def disagreement(logits, reference):
    return (logits.argmax(-1) != reference.argmax(-1)).float().mean().item()


def t5_encoder(name):
    model = transformers.T5EncoderModel.from_pretrained(name)
    for module in model.modules():
        module._keep_in_fp32_modules = module._keep_in_fp32_modules_strict = None
    return model


def case(name, load, output, precision, tolerance, error=None):
    seen = torch.cat(windows(name, (DOCS / "guide.md").read_text(), 4)).split(2)
    unseen = [
        w for page in (LICENCE, DOCS / "checkpoints.md", DOCS / "video.md") for w in windows(name, page.read_text(), 6)
    ]
    model, calls = load(name).eval(), []

    def run(model, ids):
        calls.append(ids)
        return output(model(ids))

    runs = [lambda model, ids=ids: run(model, ids) for ids in seen]
    policy = mezzo.tune(model, runs, precision=precision, tolerance=tolerance, error=error)
    print(f"\n{name}, after {len(calls)} runs:\n{policy}")
    measure = error or (lambda value, reference: relative_error([value], [reference]))
    with torch.no_grad():
        references = [output(model(ids)) for ids in unseen]
        for label, chosen in (("untuned", precision), ("tuned", policy)):
            prepared = mezzo.Runtime(chosen, "cpu").prepare(load(name).eval())
            errors = [measure(output(prepared(ids)), wanted) for ids, wanted in zip(unseen, references, strict=True)]
            print(
                f"{len(unseen)} unseen windows, {label}: mean {sum(errors) / len(errors):.2%}, worst {max(errors):.2%}"
            )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    case("google/flan-t5-small", t5_encoder, lambda out: out.last_hidden_state, "fp16-true", 0.01)
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained
    case("openai-community/gpt2", gpt2, lambda out: out.logits, "bf16-true", 0.03, disagreement)
