"""Each trainer on a tiny model, which is saved in bf16 as most on the hub are."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{index}" for index in range(61)]


def dataset(columns):
    import datasets  # Here, so that tests of the models alone run without it.

    datasets.disable_progress_bars()
    return datasets.Dataset.from_dict(columns)


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", model_max_length=32
    )


def texts(seed, count=32, length=6):
    starts = torch.randint(len(WORDS), (count,), generator=torch.Generator().manual_seed(seed)).tolist()
    return [" ".join((2 * WORDS)[start : start + length - start % 3]) for start in starts]


def rows(count=32):
    tokens = torch.randint(3, 12, (count, 12), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def save_models(folder):
    torch.manual_seed(0)
    common = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, **common}
    t5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    made = {
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)),
        "reward": transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**sizes, num_labels=1)),
        "t5": transformers.T5ForConditionalGeneration(transformers.T5Config(**t5, **common, dropout_rate=0.0)),
        "bert": transformers.BertModel(transformers.BertConfig(**sizes, **no_dropout)),
    }
    for name, model in made.items():
        model.bfloat16().save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    return folder


def settings(out, **changes):
    defaults = {
        "output_dir": str(out),
        "max_steps": 6,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return defaults | changes


def llama(folder, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "llama", dtype=dtype)


def lora():
    import peft

    return peft.LoraConfig(r=4, task_type="CAUSAL_LM")


# Each builder takes the folder of the models, `ready` to call on the model first, the model's dtype, and the settings.


def plain(folder, ready, dtype, arguments):
    args = transformers.TrainingArguments(**arguments)
    return transformers.Trainer(ready(llama(folder, dtype)), args, train_dataset=rows(), eval_dataset=rows(8))


def seq2seq(folder, ready, dtype, arguments):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "t5", dtype=dtype)
    args = transformers.Seq2SeqTrainingArguments(**arguments, predict_with_generate=True, generation_max_length=6)
    return transformers.Seq2SeqTrainer(ready(model), args, train_dataset=rows(), eval_dataset=rows(8))


def sft(folder, ready, dtype, arguments, **more):
    import trl

    data = dataset({"text": texts(0)})
    model = ready(llama(folder, dtype))
    return trl.SFTTrainer(
        model, trl.SFTConfig(**arguments), train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **more
    )


def sft_lora(folder, ready, dtype, arguments):
    torch.manual_seed(0)
    return sft(folder, ready, dtype, arguments, peft_config=lora())


def dpo(folder, ready, dtype, arguments, **more):
    import trl

    answers = {name: [f" {text}" for text in texts(seed)] for seed, name in enumerate(["chosen", "rejected"], 1)}
    data = dataset({"prompt": texts(0), **answers})
    args = trl.DPOConfig(**arguments)
    model = ready(llama(folder, dtype))
    return trl.DPOTrainer(model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **more)


def dpo_lora(folder, ready, dtype, arguments):
    torch.manual_seed(0)
    return dpo(folder, ready, dtype, arguments, peft_config=lora())


def share_of_low_words(completions, **_):
    return [sum(word in WORDS[:30] for word in text.split()) / 4 for text in completions]


def grpo(folder, ready, dtype, arguments, rewards=(share_of_low_words,)):
    import trl

    data = dataset({"prompt": texts(0)})
    args = trl.GRPOConfig(**arguments, num_generations=4, max_completion_length=4, beta=0.01)
    model = ready(llama(folder, dtype))
    return trl.GRPOTrainer(
        model, list(rewards), args, train_dataset=data, eval_dataset=data.take(2), processing_class=tokenizer()
    )


def sentences(folder, ready, dtype, arguments, loss="MultipleNegativesRankingLoss", **columns):
    import sentence_transformers as st

    model = ready(st.SentenceTransformer(str(folder / "bert"), device="cpu", model_kwargs={"dtype": dtype}))
    data = dataset({"anchor": texts(0), "positive": texts(1), **columns})
    args = st.SentenceTransformerTrainingArguments(**arguments)
    loss = getattr(sentence_losses(), loss)(model) if isinstance(loss, str) else loss(model)
    return st.SentenceTransformerTrainer(model, args, train_dataset=data, eval_dataset=data.take(8), loss=loss)


def sentence_losses():
    import sentence_transformers as st

    return st.sentence_transformer.losses if hasattr(st, "sentence_transformer") else st.losses


BUILDERS = {builder.__name__: builder for builder in (plain, seq2seq, sft, sft_lora, dpo, dpo_lora, grpo, sentences)}
