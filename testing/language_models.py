"""A Hugging Face model and a tokenizer that need no download."""

import string

import tokenizers
import torch
import transformers


def tiny_llama(dtype=torch.float32, vocab_size=31):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def letter_tokenizer():
    letters = ["<pad>", "<s>", "</s>", *string.ascii_letters, *string.digits, " ", "."]
    model = tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
