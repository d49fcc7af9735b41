"""A tiny random language model in a folder, with a tokenizer that makes a token of each character."""

import random
import string

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CHARACTERS = f"{string.ascii_lowercase}é \n\r\ufeff"
OPENING = 1


def save_model(folder):
    vocabulary = {name: number for number, name in enumerate(["<unk>", "<s>", *CHARACTERS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", OPENING)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), num_hidden_layers=2, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def prose(characters, seed=0):
    return "".join(random.Random(seed).choices(CHARACTERS[:-2], k=characters))
