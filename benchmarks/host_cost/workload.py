"""A Llama of 24 layers and width 32 on 8 tokens: its training step and its `generate`, with and without mezzo."""

import torch
import transformers

import mezzo

VOCABULARY = 128
TOKENS = 8
NEW_TOKENS = 16
TRAINING_PRESETS = ("fp32", "bf16", "fp16", "bf16-split", "bf16-true", "bf16-compact", "bf16-minimal")
# Enough for fp16's loss scale to settle, and for every kernel to load.
WARM_UP = 3


def llama(device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=32, intermediate_size=64, num_hidden_layers=24, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).to(device)


def tokens(device):
    return torch.randint(VOCABULARY, (1, TOKENS), generator=torch.Generator().manual_seed(0)).to(device)


def autocast_step(device):
    model = llama(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(tokens):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _prepared(precision, device):
    rt = mezzo.Runtime(precision, device=device)
    model = llama(device)
    return rt, *rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))


def own_loop_step(precision, device):
    _, model, optimizer = _prepared(precision, device)

    def step(tokens):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def updater_step(precision, device):
    rt, model, optimizer = _prepared(precision, device)
    update = rt.updater(optimizer)

    def step(tokens):
        with rt.autocast():
            loss = model(tokens, labels=tokens).loss
        update(loss, weight=tokens.numel())
        return loss

    return step


LOOPS = {"own loop": own_loop_step, "updater": updater_step}


def plain_generate(device):
    return _greedy(llama(device).bfloat16())


def mezzo_generate(precision, device):
    return _greedy(mezzo.Runtime(precision, device=device).prepare(llama(device)))


def _greedy(model):
    model.eval()

    def generate(tokens):
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(tokens, do_sample=False, pad_token_id=0, **lengths)[0, -1]

    return generate
