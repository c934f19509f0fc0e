"""What each format for frozen weights costs a pretrained language model, and how many bytes it stores.

python -m benchmarks.accuracy.frozen PATH/tinyshakespeare.txt

KL is from the fp32 model's next-token distribution, in nats, with its standard error over windows that are spread
evenly through the text. mezzo's presets run as they are. The peers' values are written into the model, which then runs
under `bf16`, so that rows differ by their formats alone. NF4 leaves the embedding tables and the head in bf16, as QLoRA
does. torchao has them in its int8, tied as they were, since it could not otherwise come near mezzo's size.
"""

import argparse
import gc
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, PerRow, quantize_
from torchao.quantization.quantize_.workflows import Int4ChooseQParamsAlgorithm

import mezzo
from benchmarks.common import nf4

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = ("bf16", "int8", "int4")
_INT8_ROWS = Int8WeightOnlyConfig(granularity=PerRow(), set_inductor_config=False)
_INT8_GROUPS = Int8WeightOnlyConfig(granularity=PerGroup(32), set_inductor_config=False)
_INTX_GROUPS = IntxWeightOnlyConfig(torch.int8, PerGroup(32))
# For the layers and for the tables. Groups of 32 are the smallest that its int4 kernel for a CPU takes.
TORCHAO = {
    "torchao-int8-rows": (_INT8_ROWS, _INT8_ROWS),
    "torchao-int8-32": (_INT8_GROUPS, _INT8_GROUPS),
    "torchao-intx8-32": (_INTX_GROUPS, _INTX_GROUPS),
    "torchao-int4-32": (PrototypeInt4WeightOnlyConfig(32, Int4ChooseQParamsAlgorithm.TINYGEMM, False), _INT8_GROUPS),
    "torchao-int4-32-hqq": (PrototypeInt4WeightOnlyConfig(32, Int4ChooseQParamsAlgorithm.HQQ, False), _INT8_GROUPS),
}
FORMATS = (*PRESETS, "nf4-64", *TORCHAO)


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval().requires_grad_(False)


def stored_bytes(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(stored_bytes(getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0])


def round_by_torchao(matrix, config):
    """Write the values that torchao's own matmul reads, and return the bytes that it stores."""
    layer = nn.Linear(*reversed(matrix.shape), bias=False, device="meta")
    layer.weight = nn.Parameter(matrix.bfloat16().contiguous(), requires_grad=False)
    quantize_(layer, config)
    if not hasattr(layer.weight, "__tensor_flatten__"):
        raise SystemExit(f"torchao cannot pack a matrix of shape {tuple(matrix.shape)} by {config}.")
    matrix.copy_(F.linear(torch.eye(matrix.size(1), dtype=torch.bfloat16), layer.weight).T)
    return stored_bytes(layer.weight)


def round_by_peer(model, name):
    """In place. Returns the stored bytes, with what is not packed in bf16."""
    matrices = nf4.layer_matrices(model)
    if name in TORCHAO:
        for_layers, for_tables = TORCHAO[name]
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        tables = {module.weight for module in (*embeddings, model.get_output_embeddings())}
        size = sum(round_by_torchao(matrix, for_layers) for matrix in matrices)
        size += sum(round_by_torchao(table, for_tables) for table in tables)
        matrices += tables
    else:
        nf4.round_layers(model)
        size = nf4.BYTES_PER_VALUE * sum(matrix.numel() for matrix in matrices)
    return size + 2 * (model.num_parameters() - sum(matrix.numel() for matrix in matrices))


def prepared(source, name):
    """The model, and its stored bytes per parameter."""
    model = load(source)
    count = model.num_parameters()
    if name in PRESETS:
        model = mezzo.Runtime(name, "cpu").prepare(model)
        return model, sum(map(stored_bytes, model.parameters())) / count
    size = round_by_peer(model, name)
    return mezzo.Runtime("bf16", "cpu").prepare(model), size / count


def log_probabilities(model, window):
    return model(window[None], use_cache=False).logits[0].float().log_softmax(-1)


def row(source, name, windows, exact):
    model, size = prepared(source, name)
    divergences, agreements, losses = [], [], []
    for window, expected in zip(windows, exact, strict=True):
        found = log_probabilities(model, window)
        divergences.append(F.kl_div(found, expected, reduction="batchmean", log_target=True).item())
        agreements.append((found.argmax(-1) == expected.argmax(-1)).float().mean().item())
        losses.append(F.nll_loss(found[:-1], window[1:]).item())
    error = statistics.stdev(divergences) / len(windows) ** 0.5
    divergence, agreement, loss = map(statistics.fmean, (divergences, agreements, losses))
    return f"{name:22}{divergence:9.5f}{error:9.5f}{agreement:16.1%}{loss:9.4f}{size:21.3f}"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--windows", type=int, default=16)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < options.windows * options.context:
        parser.error(f"{options.text} has only {len(tokens)} tokens. Use a longer text or fewer windows.")
    windows = tokens.unfold(0, options.context, options.context)
    windows = windows[:: len(windows) // options.windows][: options.windows]

    model = load(options.model)
    exact = [log_probabilities(model, window) for window in windows]
    del model
    loss = statistics.fmean(
        F.nll_loss(each[:-1], window[1:]).item() for each, window in zip(exact, windows, strict=True)
    )
    print(f"{options.model}, {len(windows)} windows of {options.context} tokens. In fp32 the loss is {loss:.4f}.")
    print(f"{'':22}{'KL':>9}{'error':>9}{'same top token':>16}{'loss':>9}{'bytes per parameter':>21}")
    for name in options.formats:
        print(row(options.model, name, windows, exact), flush=True)
        gc.collect()  # A prepared model is in a reference cycle.


if __name__ == "__main__":
    main()
