"""transformers' pipelines and `save_pretrained`, on prepared models."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from mezzo import Runtime
from tests.support import TRAINING_PRESETS, cpu_runtime, flat, relative_error

BF16, FP32 = torch.bfloat16, torch.float32
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "a", "mat"]
TOKENS = torch.arange(len(WORDS)).repeat(2, 1)


def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def bert(kind):
    return kind(transformers.BertConfig(vocab_size=len(WORDS), **SIZES)), {"tokenizer": tokenizer()}


def llama():
    config = transformers.LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, **SIZES)
    return transformers.LlamaForCausalLM(config)


def resnet():
    pytest.importorskip("PIL")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    return transformers.ResNetForImageClassification(config), {
        "image_processor": transformers.ViTImageProcessor(size=16)
    }


def wav2vec():
    convolutions = {"conv_dim": [16], "conv_stride": [8], "conv_kernel": [16], "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=len(WORDS), **convolutions, **SIZES))
    return model, {"feature_extractor": transformers.Wav2Vec2FeatureExtractor(), "tokenizer": SpellsOut()}


class SpellsOut:
    def decode(self, tokens, **_):
        return " ".join(WORDS[token] for token in tokens)


NOISE = np.random.default_rng(0).random((16, 16, 3), dtype=np.float32)
TASKS = {
    "text-generation": (lambda: (llama(), {"tokenizer": tokenizer(), "max_new_tokens": 1}), "the cat"),
    "text-classification": (lambda: bert(transformers.BertForSequenceClassification), "the cat sat"),
    "fill-mask": (lambda: bert(transformers.BertForMaskedLM), "the [MASK] sat"),
    "feature-extraction": (lambda: bert(transformers.BertModel), "the cat sat"),
    "image-classification": (resnet, None),
    "automatic-speech-recognition": (wav2vec, NOISE.flatten()),
}


def picture():
    return pytest.importorskip("PIL.Image").fromarray((255 * NOISE).astype(np.uint8))


def build(task, prepare=lambda model: model, **options):
    torch.manual_seed(0)
    model, parts = TASKS[task][0]()
    return pipeline(task, model=prepare(model.eval()), **parts, **options)


def traffic(pipe, task):
    """The floats that the pipeline hands its model, and the model's first output."""
    calls = []
    pipe.model.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    assert pipe(picture() if pipe.image_processor else TASKS[task][1])
    args, kwargs, output = calls[0]
    return [x for x in (*args, *kwargs.values()) if torch.is_tensor(x) and x.is_floating_point()], output[0]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("preset", ["bf16", "bf16-true", "fp16-true"])
def test_a_pipeline_hands_a_prepared_model_fp32_and_gets_fp32s_result(preset, task):
    exact_inputs, exact = traffic(build(task, device="cpu"), task)
    prepare = cpu_runtime(preset).prepare
    for pipe in (build(task, prepare, dtype=BF16, device="cpu"), prepare(build(task))):
        inputs, output = traffic(pipe, task)
        assert all(torch.equal(*pair) for pair in zip(inputs, exact_inputs, strict=True))
        assert output.dtype is FP32
        assert 0 < relative_error(output, exact) < 0.03


def test_a_pipeline_of_a_model_that_was_never_prepared_is_left_alone():
    cpu_runtime("bf16-true").prepare(llama())
    assert build("image-classification", lambda model: model.to(BF16), device="cpu").dtype is BF16


def test_a_pipeline_runs_where_the_policy_does(cuda):
    task = "text-classification"
    assert build(task, cpu_runtime("bf16-true").prepare).model.device.type == "cpu"
    rt = Runtime("bf16-true", cuda)
    pipe = rt.prepare(build(task, device="cpu"), offload=True)
    with rt.on_device(pipe):
        assert traffic(pipe, task)[1].device == cuda
    assert pipe.model.device.type == "cpu"


def test_pipelines_may_be_imported_after_prepare():
    code = """
import sys, torch, transformers, mezzo
config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=0, num_attention_heads=1)
model = mezzo.Runtime("bf16-true", "cpu").prepare(transformers.BertModel(config))
assert "transformers.pipelines" not in sys.modules
assert transformers.FeatureExtractionPipeline(model).dtype is torch.float32
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("preset", ["bf16-true", "fp16-true"])
def test_a_sentence_transformer_encodes_to_fp32(preset, tmp_path):
    model, parts = bert(transformers.BertModel)
    for part in (model, parts["tokenizer"]):
        part.save_pretrained(tmp_path)
    encoder = SentenceTransformer(str(tmp_path), device="cpu")
    exact = encoder.encode(["the cat sat", "a mat"])
    found = cpu_runtime(preset).prepare(encoder).encode(["the cat sat", "a mat"])
    assert found.dtype == np.float32
    assert 0 < relative_error(torch.from_numpy(found), torch.from_numpy(exact)) < 0.02


def values(model):
    return flat(parameter.detach().double() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("preset", "variant"),
    [*((preset, "resized") for preset in TRAINING_PRESETS), ("bf16", "frozen table"), ("bf16-true", "fp32 norms")],
)
def test_what_is_saved_loads_by_default_with_every_bit(preset, variant, tmp_path):
    llama().to(BF16).save_pretrained(tmp_path / "start")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    model.get_input_embeddings().requires_grad_(variant != "frozen table")
    cpu_runtime(preset, keep_fp32=["*norm"] if variant == "fp32 norms" else ()).prepare(model)
    if variant == "resized":
        model.resize_token_embeddings(16)
    start = values(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(2):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    stored = model.dtype
    model.save_pretrained(tmp_path / "end")

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end")
    assert torch.equal(values(loaded), values(model))
    assert not torch.equal(values(loaded), start)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert (loaded.dtype is BF16) == (preset in ("bf16-true", "bf16-compact", "bf16-minimal") and variant == "resized")
    assert model.dtype is stored
