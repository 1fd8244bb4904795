"""`--model` on Hugging Face files as people save and edit them."""

import json
import re
import shutil

import pytest
import torch

from gradkit.tools.train import run
from testing.command import SMALL_FLAGS, gradkit, slow, train_on_rank

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

TEXT = "Déjà vu, all over again.\n" * 60
LLAMA = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 8, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}


def save_model(folder, fields):
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(TEXT.split()))}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="vu,"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(**fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "text").write_text(TEXT, encoding="utf-8")


def train(folder, *flags):
    return gradkit("train", "--ranks=1", *SMALL_FLAGS, "--model", folder, "--text", folder / "text", *flags)


def one_line(status, output, errors):
    assert (status, output, errors.count("\n")) == (1, "", 1), errors
    return errors


def test_a_hugging_face_model_trains(tmp_path):
    save_model(tmp_path, GPT2)
    status, output, _ = train(tmp_path, "--steps=25", "--lr=0.01")
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups())
    assert (status, after < before / 2) == (0, True)
    assert "at most 16 positions" in train(tmp_path, "--context=17")[2]


@pytest.mark.slow
def test_a_model_resumes_on_another_number_of_ranks(ranks, tmp_path):
    save_model(tmp_path / "model", LLAMA)
    flags = {"model": str(tmp_path / "model"), "save": tmp_path / "run", "resume": tmp_path / "run"}
    ranks(2, train_on_rank, steps=1, **flags)
    assert "Resuming after step 1" in ranks(1, train_on_rank, steps=2, **flags)[0]


def test_rotary_frequencies_keep_their_precision(tmp_path, monkeypatch):
    save_model(tmp_path, LLAMA)
    models = []
    monkeypatch.setattr(run, "held_out_loss", lambda model, *_: models.append(model) or 0.0)
    assert train(tmp_path, "--steps=1")[0] == 0
    assert {buffer.dtype for buffer in models[0].buffers()} == {torch.float32}
    assert {weight.dtype for weight in models[0].parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("encoding", ["utf-16", slow("utf-8-sig"), slow("utf-16-be")])
def test_a_config_reads_alike_however_it_was_saved(tmp_path, encoding):
    save_model(tmp_path, LLAMA)
    (tmp_path / "generation_config.json").unlink()  # then transformers turns to config.json for that too
    config = tmp_path / "config.json"
    planned, trained = gradkit("plan", "--json", "--model", tmp_path), train(tmp_path, "--steps=1")[1]
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert gradkit("plan", "--json", "--model", config) == planned
    assert re.search("Held-out.*", trained)[0] in train(tmp_path, "--steps=1")[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no config.json"),
        (b"", "is empty"),
        (b'{"model_type": "llama",\n}', "not JSON"),
        ('{"model_type": "llama", "by": "Zoë"}'.encode("cp1252"), "not UTF-8"),
        (b"[]", "no JSON object"),
        (b"{}", "no model_type"),
        ({"model_type": "lama"}, "no model_type 'lama'"),
        ({"model_type": "vit"}, "model_type vit"),
        (LLAMA | {"vocab_size": 1000.0}, "vocab_size is 1000.0"),
        (LLAMA | {"hidden_size": "32"}, 'hidden_size is "32"'),
        (LLAMA | {"hidden_size": None}, "hidden_size"),
        (LLAMA | {"intermediate_size": -1}, "intermediate_size is -1"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        (LLAMA | {"num_attention_heads": 7}, "num_attention_heads"),
        (LLAMA | {"model_type": "qwen2", "num_attention_heads": 7}, "does not divide the 32"),
        (LLAMA | {"vocab_size": [1]}, "Check vocab_size in"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (LLAMA | {"hidden_act": "swiglu2"}, "hidden_act"),
        (GPT2 | {"n_head": 5}, "n_head"),
        ({"model_type": "llava", "text_config": {"hidden_size": 0}}, "text_config.hidden_size is 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_config_gets_one_line_that_names_the_cause(tmp_path, content, cause):
    save_model(tmp_path, GPT2)
    (config := tmp_path / "config.json").unlink()
    if content is not None:
        config.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    assert cause in one_line(*gradkit("plan", "--model", tmp_path))
    assert cause in one_line(*train(tmp_path))


def test_heads_with_a_width_of_their_own_need_not_divide_the_models(tmp_path):
    heads = {"model_type": "qwen3", "num_attention_heads": 7, "num_key_value_heads": 7, "head_dim": 8}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | heads))
    assert gradkit("plan", "--model", tmp_path)[0] == 0


@pytest.mark.parametrize("change", [{"num_hidden_layers": 2}, {"intermediate_size": 64}])
def test_weights_that_the_files_lack_are_not_made_up(tmp_path, change):
    save_model(tmp_path, LLAMA)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    assert "have no model.layers." in one_line(*train(tmp_path))


def test_a_model_that_sees_the_answer_is_refused(tmp_path):
    save_model(tmp_path, LLAMA | {"model_type": "bert"})
    assert "tokens that it must predict" in one_line(*train(tmp_path))


def test_a_missing_or_foreign_tokenizer_is_named(tmp_path):
    save_model(tmp_path, GPT2 | {"vocab_size": 3})
    assert "vocab_size is 3" in one_line(*train(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{")
    assert "Cannot use the tokenizer" in one_line(*train(tmp_path))
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer" in one_line(*train(tmp_path))


def test_truncated_weights_get_one_line(tmp_path):
    save_model(tmp_path, GPT2)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-100])
    assert "Cannot load" in one_line(*train(tmp_path))


def test_a_folders_name_is_shown_as_text(tmp_path):
    save_model(tmp_path / "plain", GPT2)
    folder = shutil.move(tmp_path / "plain", tmp_path / "[red]:smile:\n")
    for _, output, _ in (gradkit("plan", "--model", folder), train(folder, "--steps=1")):
        assert r"[red]:smile:\n" in output
