import math
import re
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codetok import InputError
from codetok.chat.batches.encode import encode_examples
from codetok.chat.batches.iterate import batch_iterator, collate
from codetok.chat.scanner.scan import scan
from codetok.eval.datasets.gather import SAMPLES_DIRECTORY
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
from tests.support.chats import (
    encode_rows,
    load_hf_tokenizer,
    make_assistant_turn,
    make_chat_row,
    make_user_turn,
    to_dicts,
)
from tests.support.environment import (
    GPT2,
    OLMO2,
    require_hub_tokenizer,
    require_library,
    require_public_file,
)
from tests.support.real_templates import remove_generation_tags

PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
HH_PROMPT = "\n\nHuman: " + "one two " * 20 + "\n\nAssistant:"


def decode_labels(tokenizer, labels):
    return tokenizer.decode(labels[labels != -100].tolist())


def write_numbered_pairs(write_dataset, numbers):
    return write_dataset(*(PAIR | {"prompt": str(number)} for number in numbers))


def test_preference_batch_has_keys_for_prompt_and_each_response(tokenizer, write_dataset):
    [batch] = batch_iterator(write_dataset(PAIR | {"random": "R"}), tokenizer)
    suffixes = ("input_ids", "attention_mask", "labels", "response_only")
    keys = {f"{name}_{suffix}" for name in ("chosen", "rejected", "random") for suffix in suffixes}
    assert batch.keys() == keys | {"prompt", "prompt_input_ids", "prompt_attention_mask"}
    assert (batch["prompt"], batch["random_response_only"]) == (["Q"], ["R"])
    expected = load_hf_tokenizer(tokenizer.directory).apply_chat_template(
        make_chat_row("Q", "A")["messages"]
    )
    assert batch["chosen_input_ids"].tolist() == [expected["input_ids"]]
    assert batch["chosen_labels"].dtype == np.int64


texts = st.text("ab 7\n😀", max_size=30)
pairs = st.fixed_dictionaries(
    {"prompt": texts.map("Q{}".format), "chosen": texts, "rejected": texts}
)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(pairs, min_size=1, max_size=4),
    st.integers(20, 70),
    st.integers(1, 40),
    st.sampled_from(["keep_start", "keep_end"]),
)
def test_preference_batches_are_truncated_masked_and_padded(
    tokenizer, write_dataset, rows, limit, prompt_limit, mode
):
    path, pad_id = write_dataset(*rows), tokenizer.vocab["<|pad|>"]
    limits = {"max_length": limit, "max_prompt_length": prompt_limit}
    [batch] = batch_iterator(
        path, tokenizer, batch_size=4, shuffle=False, truncation_mode=mode, **limits
    )
    prefix_ids, suffix_ids = (
        tokenizer.encode(text, parse_special=True)
        for text in ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")
    )
    truncated_count, overhead = 0, len(prefix_ids + suffix_ids)
    for index, row in enumerate(rows):
        prompt = prefix_ids + tokenizer.encode(row["prompt"]) + suffix_ids
        replies = {
            name: tokenizer.encode(row[name] + "<|im_end|>\n", parse_special=True)
            for name in ("chosen", "rejected")
        }
        prompt_length = int(batch["prompt_attention_mask"][index].sum())
        if len(prompt) + max(map(len, replies.values())) <= limit:
            assert prompt_length == len(prompt)
        else:
            truncated_count += 1
            expected_length = max(min(len(prompt), prompt_limit), overhead)
            assert (
                prompt_length == expected_length
                if expected_length < limit
                else overhead <= prompt_length < limit
            )
        content_ids = tokenizer.encode(row["prompt"])
        content_ids = (
            content_ids[: prompt_length - overhead]
            if mode == "keep_start"
            else content_ids[len(prompt) - prompt_length :]
        )
        prompt = prefix_ids + content_ids + suffix_ids
        padding = batch["prompt_input_ids"].shape[1] - prompt_length
        assert batch["prompt_input_ids"][index].tolist() == [pad_id] * padding + prompt
        assert batch["prompt_attention_mask"][index].tolist() == [0] * padding + [1] * prompt_length
        for name, reply in replies.items():
            labels = [*reply[:-1], -100][
                : limit - prompt_length
            ]  # The model stops before the newline.
            reply, width = reply[: limit - prompt_length], batch[f"{name}_input_ids"].shape[1]
            size, padding = prompt_length + len(reply), width - prompt_length - len(reply)
            assert reply
            assert width <= limit
            assert batch[f"{name}_input_ids"][index].tolist() == prompt + reply + [pad_id] * padding
            assert batch[f"{name}_attention_mask"][index].tolist() == [1] * size + [0] * padding
            assert (
                batch[f"{name}_labels"][index].tolist()
                == [-100] * prompt_length + labels + [-100] * padding
            )
    assert scan(path, tokenizer, **limits).preference.truncation.cut == truncated_count


def test_hh_transcripts_are_verbatim_left_truncated_and_end_with_eos(write_dataset):
    gpt2, path = (
        require_hub_tokenizer(GPT2),
        write_dataset({"chosen": HH_PROMPT + " Four", "rejected": HH_PROMPT + " Five"}),
    )
    [batch] = batch_iterator(path, gpt2, max_length=16, max_prompt_length=12)
    assert batch["prompt"] == [HH_PROMPT]
    assert gpt2.decode(batch["prompt_input_ids"][0]) == "\n\nHuman: one one two \n\nAssistant:"
    assert decode_labels(gpt2, batch["chosen_labels"]) == " Four<|endoftext|>"


@pytest.mark.parametrize(
    ("template", "end_token"),
    [
        ("chatml", "<|im_end|>"),
        ("llama3", "<|eot_id|>"),
        ("tekken", "</s>"),
        ("hh", "<|endoftext|>"),
    ],
)
def test_sft_and_dpo_labels_have_the_same_end_token(tokenizer, write_dataset, template, end_token):
    [sft] = encode_examples(write_dataset(make_chat_row("Q", "7")), tokenizer, template=template)
    row = {"prompt": [make_user_turn("Q")], "chosen": "7", "rejected": "8"}
    [dpo] = encode_examples(write_dataset(row), tokenizer, template=template)
    assert decode_labels(tokenizer, sft["labels"]).partition("7")[2] == end_token
    assert decode_labels(tokenizer, dpo["chosen_labels"]).partition("7")[2].rstrip() == end_token


@pytest.mark.parametrize("name", ["bundled", "messages_gsm8k.jsonl", "messages_weather_calls.json"])
def test_chat_loss_mask_matches_transformers(tokenizer, name):
    path = (
        SAMPLES_DIRECTORY / "chat.jsonl"
        if name == "bundled"
        else require_public_file(f"chat/{name}")
    )
    examples = encode_examples(path, tokenizer, max_length=10_000)
    for example, (row, _) in zip(examples, encode_rows(path, tokenizer), strict=True):
        expected = load_hf_tokenizer(tokenizer.directory).apply_chat_template(
            to_dicts(row.messages), tools=row.tools, return_assistant_tokens_mask=True
        )
        assert example["input_ids"].tolist() == expected["input_ids"]
        assert (example["labels"] != -100).tolist() == expected["assistant_masks"]


def test_loss_mask_is_inferred_without_generation_tags(write_dataset):
    olmo = require_hub_tokenizer(OLMO2)
    [batch] = batch_iterator(write_dataset(make_chat_row("a", "assistant", "a", "好😀")), olmo)
    assert batch.keys() == {"input_ids", "attention_mask", "labels"}
    assert decode_labels(olmo, batch["labels"]) == "assistant<|endoftext|>好😀<|endoftext|>"


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize(
    "flag",
    [
        *({key: False} for key in ("loss", "train", "training")),
        *({"weight": 0}, {"loss_weight": 0.0}, {"Train": "False"}),
    ],
)
def test_turn_with_false_training_flag_is_loss_masked(
    tokenizer, write_dataset, write_template, flag, has_tags
):
    template = (
        "chatml"
        if has_tags
        else write_template(remove_generation_tags(BUILT_IN_TEMPLATES["chatml"]))
    )
    replies = [
        make_assistant_turn("A", **flag),
        make_assistant_turn("B", weight=1),
        make_assistant_turn("", **flag),
        make_assistant_turn(""),
    ]
    row = {"messages": [turn for reply in replies for turn in (make_user_turn("Q"), reply)]}
    [example] = encode_examples(write_dataset(row), tokenizer, template=template)
    assert decode_labels(tokenizer, example["labels"]) == "B<|im_end|><|im_end|>"


def test_invalid_or_inapplicable_training_flag_is_logged(tokenizer, write_dataset, caplog):
    invalid_flag_row = {"messages": [make_user_turn("Q"), make_assistant_turn("A", train="maybe")]}
    user_flag_row = {"messages": [make_user_turn("Q") | {"train": True}, make_assistant_turn("A")]}
    assert len(encode_examples(write_dataset(invalid_flag_row, user_flag_row), tokenizer)) == 1
    skip_warning, flag_warning = caplog.messages
    assert re.search(r"\btrain\b.*line 1\b", skip_warning)
    assert re.search(r"train.*line 2\b", flag_warning)


def test_chat_without_labels_is_skipped_or_has_its_prompt_truncated(
    tokenizer, write_dataset, caplog
):
    path = write_dataset(make_chat_row("7" * 20, "A"), make_chat_row("no reply"))
    [batch] = batch_iterator(path, tokenizer, batch_size=2, max_length=16)
    assert batch["input_ids"].shape == (1, 16)
    assert decode_labels(tokenizer, batch["labels"]) == "A<|im_end|>"
    skip_warning, truncation_warning = caplog.messages
    assert re.search(r"assistant.*line 2\b", skip_warning)
    assert re.findall(r"\d+", truncation_warning) == ["1", "1", "16"]
    caplog.clear()
    batch_iterator(
        write_dataset(make_chat_row("7" * 20, "A")), tokenizer, max_length=16, silent=True
    )
    assert not caplog.text


@settings(max_examples=25)
@given(st.integers(2, 12), st.integers(1, 5), st.integers(1, 3), st.integers(0, 9))
def test_batch_iterator_yields_each_example_once_per_epoch(
    tokenizer, write_dataset, size, batch_size, epochs, seed
):
    paths = [
        write_numbered_pairs(write_dataset, [0]),
        write_numbered_pairs(write_dataset, range(1, size)),
    ]
    batches = batch_iterator(paths, tokenizer, batch_size=batch_size, n_epochs=epochs, seed=seed)
    prompts = [batch["prompt"] for batch in batches]
    sizes = [min(batch_size, size - start) for start in range(0, size, batch_size)]
    assert list(map(len, prompts)) == sizes * epochs
    order = [int(prompt) for batch in prompts for prompt in batch]
    assert all(sorted(epoch) == list(range(size)) for epoch in np.reshape(order, (epochs, size)))


def test_shuffle_is_seeded_and_differs_between_epochs(tokenizer, write_dataset):
    def get_order(**options):
        batches = batch_iterator(
            write_numbered_pairs(write_dataset, range(20)), tokenizer, batch_size=8, **options
        )
        return [int(prompt) for batch in batches for prompt in batch["prompt"]]

    two_epochs = get_order(n_epochs=2, seed=1)
    assert two_epochs == get_order(n_epochs=2, seed=1) != get_order(n_epochs=2, seed=2)
    assert two_epochs[:20] != two_epochs[20:]
    assert get_order(n_examples=27, seed=1) == two_epochs[:27]
    assert get_order(shuffle=False) == list(range(20))


def test_response_missing_from_some_rows_is_dropped_with_a_warning(
    tokenizer, write_dataset, caplog
):
    [batch] = batch_iterator(write_dataset(PAIR | {"random": "R"}, PAIR), tokenizer, batch_size=2)
    assert "random_labels" not in batch
    [warning] = caplog.records
    assert warning.levelname == "WARNING"
    assert "random" in warning.getMessage()


def test_unpaired_preference_batch_includes_label(tokenizer, write_dataset):
    [batch] = batch_iterator(
        write_dataset({"prompt": "Q", "completion": "A", "label": False}), tokenizer
    )
    assert (batch["label"], batch["completion_response_only"]) == ([False], ["A"])


def test_collate_accepts_lists_and_codetok_or_transformers_tokenizers(tokenizer):
    examples = [{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [5], "labels": [5]}]
    for collate_tokenizer in (tokenizer, load_hf_tokenizer(tokenizer.directory)):
        assert {
            key: rows.tolist() for key, rows in collate(examples, collate_tokenizer).items()
        } == {
            "input_ids": [[5, 6], [5, tokenizer.vocab["<|pad|>"]]],
            "attention_mask": [[1, 1], [1, 0]],
            "labels": [[-100, 6], [5, -100]],
        }


def test_torch_batches_match_numpy_batches_as_int64_tensors(tokenizer, write_dataset):
    torch, path = (
        require_library("torch"),
        write_dataset(make_chat_row("Q", "A"), make_chat_row("Q", "B B B")),
    )
    [expected] = batch_iterator(path, tokenizer, batch_size=2, shuffle=False)
    [direct] = batch_iterator(path, tokenizer, batch_size=2, shuffle=False, return_tensors="pt")
    collate_fn = partial(collate, tokenizer=tokenizer, return_tensors="pt")
    [loaded] = torch.utils.data.DataLoader(
        encode_examples(path, tokenizer), 2, collate_fn=collate_fn
    )
    for key, array in expected.items():
        assert direct[key].dtype == loaded[key].dtype == torch.int64
        assert direct[key].tolist() == loaded[key].tolist() == array.tolist()


def test_missing_torch_error_names_install_command(tokenizer, write_dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="pip install torch"):
        batch_iterator(write_dataset(PAIR), tokenizer, return_tensors="pt")


@pytest.mark.slow
@settings(max_examples=40)
@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 4), st.integers(1, 30), st.data())
def test_ranks_get_shards_with_equal_batch_counts(
    tokenizer, size, batch_size, world_size, example_count, data
):
    rows = [PAIR | {"prompt": str(number)} for number in range(size)]

    def get_prompts(**options):
        batches = batch_iterator(
            rows, tokenizer, batch_size=batch_size, n_examples=example_count, **options
        )
        prompt_batches = [batch["prompt"] for batch in batches]
        assert len(prompt_batches) == len(batches)
        return prompt_batches

    shards = [get_prompts(rank=rank, world_size=world_size) for rank in range(world_size)]
    assert len({tuple(map(len, shard)) for shard in shards}) == 1
    single_rank_counts = Counter(prompt for batch in get_prompts() for prompt in batch)
    sharded_counts = Counter(prompt for shard in shards for batch in shard for prompt in batch)
    assert single_rank_counts <= sharded_counts
    assert sharded_counts.total() - example_count <= math.ceil(example_count / size) * (
        world_size - 1
    )
    start = data.draw(st.integers(0, len(shards[0])))
    assert get_prompts(world_size=world_size, start_batch=start) == shards[0][start:]


def test_none_disables_max_length_and_seed(tokenizer):
    rows = [PAIR | {"prompt": f"{number} " + "7" * 600} for number in range(20)]
    first, second = (
        next(batch_iterator(rows, tokenizer, batch_size=20, seed=None, max_length=None))
        for _ in "12"
    )
    assert first["prompt"] != second["prompt"]
    assert sorted(first["prompt"]) == sorted(second["prompt"])
    assert first["prompt_attention_mask"].sum(axis=1).min() > 600


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size.*0"),
        ({"n_epochs": 1, "n_examples": 1}, "n_epochs.*n_examples"),
        ({"max_length": 1}, r"max_length.*\b2\b"),
        ({"truncation_mode": "left"}, "keep_start.*keep_end"),
        ({"return_tensors": "tf"}, "'np'.*'pt'"),
        ({"rank": 2, "world_size": 2}, r"rank.*\b2\b"),
        ({"world_size": 2, "seed": None}, "seed"),
        ({"start_batch": 2}, r"start_batch(?=.*\b2\b).*\b1\b"),
        ({"max_length": 5}, r"rows0\.jsonl.*max_length"),
    ],
)
def test_batch_iterator_rejects_invalid_options_before_iteration(
    tokenizer, write_dataset, options, message
):
    with pytest.raises(InputError, match=message):
        batch_iterator(write_dataset(PAIR), tokenizer, **options)


def test_batch_iterator_rejects_mixed_chat_and_preference_data(tokenizer, write_dataset):
    with pytest.raises(InputError, match=r"rows1\.jsonl(?=.*chat).*preference"):
        batch_iterator([write_dataset(PAIR), write_dataset(make_chat_row("Q", "A"))], tokenizer)
