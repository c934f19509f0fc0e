"""Timing llama.cpp on a transformers Llama. It needs llama.cpp's programs, and the `gguf` package to write a model."""

import ctypes
import json
import subprocess

import torch


def instructions(programs):
    """The vector instructions that it was built for. Its speed depends on them, and conda-forge's has only SSE3."""
    files = [*programs.glob("libggml-cpu.so"), *programs.parent.glob("lib/libggml-cpu.so")]
    if not files:
        return "instructions that are not known"
    library = ctypes.CDLL(files[0])
    names = ("sse3", "avx2", "avx512", "avx512_vnni", "amx_int8", "neon")
    return ", ".join(name for name in names if getattr(library, f"ggml_cpu_has_{name}")())


def write(model, file):
    """With no tokeniser, and queries and keys in transformers' order, which changes the text but not the work."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(file, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().to(torch.float16 if weight.ndim > 1 else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(programs, source, kind):
    target = source.with_stem(kind)
    subprocess.run([programs / "llama-quantize", source, target, kind], check=True, capture_output=True)
    return target


def seconds(programs, file, prompt, tokens):
    """By its own clock, after its warm-up, with the better of its two kinds of attention. It chooses no tokens."""
    work = ["-p", "0", "-n", "0", "-pg", f"{prompt},{tokens}", "-fa", "0,1", "-r", "1"]
    command = [programs / "llama-bench", "-m", file, "-t", str(torch.get_num_threads()), *work, "-o", "json"]
    runs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return min(run["avg_ns"] for run in runs) / 1e9
