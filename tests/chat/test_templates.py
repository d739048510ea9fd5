import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from codetok import InputError, LoadedTokenizer, encode_examples
from codetok.chat.scanner.scan import scan
from codetok.eval.datasets.gather import SAMPLES_DIRECTORY
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
from codetok.messages.templates.render import ChatTemplate
from codetok.messages.templates.source import load_template_source
from tests.support.chats import (
    CALL,
    TOOL,
    encode_rows,
    load_hf_tokenizer,
    make_assistant_turn,
    make_chat_row,
    make_turn,
    make_user_turn,
    to_dicts,
    to_messages,
)
from tests.support.environment import OLMO2, require_hub_tokenizer, require_public_file
from tests.support.real_templates import read_template, remove_generation_tags

EXPECTED_RENDERINGS = {
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
    "<|im_start|>assistant\nA<|im_end|>\n",
    "tekken": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>",
    "tekken-spaced": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST] U [/INST]A</s>",
    "llama3": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>",
    "hh": "S\n\nHuman: U\n\nAssistant: A",
}
# Like a reasoning model's template: it drops earlier reasoning, and its generation prompt ends with
# `<think>`.
REASONING_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content if loop.last else m.content.split('</think>')[-1] | trim }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>{% endif %}"""


def create_template(source):
    return ChatTemplate(source, "test", {}, ["<|im_start|>", "<|im_end|>"])


def slice_ranges(rendered, ranges):
    return [rendered.text[start:stop] for start, stop, *_ in ranges]


@pytest.mark.parametrize("name", BUILT_IN_TEMPLATES)
def test_built_in_templates_render_expected_strings(name):
    messages = [make_turn("system", "S"), make_user_turn("U"), make_assistant_turn("A")]
    assert (
        create_template(BUILT_IN_TEMPLATES[name]).render(to_messages(messages)).text
        == EXPECTED_RENDERINGS[name]
    )


def test_chatml_renders_tools_calls_results_and_reasoning_in_transformers(tokenizer):
    as_text = {"function": {"name": "add", "arguments": '{"a":3}'}}
    messages = [
        make_turn("system", "S"),
        make_user_turn([{"type": "text", "text": "U"}, {"type": "image"}]),
        {"role": "assistant", "reasoning_content": "R", "tool_calls": [CALL, as_text]},
        make_turn("tool", "3"),
        make_assistant_turn("A"),
    ]
    calls = (
        '<think>\nR\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n'
        '</tool_call>\n<tool_call>\n{"name": "add", "arguments": {"a":3}}\n</tool_call><|im_end|>'
    )
    encoding = load_hf_tokenizer(tokenizer.directory).apply_chat_template(
        messages, tools=[TOOL], return_dict=True, return_assistant_tokens_mask=True
    )
    assert tokenizer.decode(encoding["input_ids"]) == (
        f"<|im_start|>system\nS\n\n<tools>\n{json.dumps(TOOL)}\n</tools><|im_end|>\n"
        f"<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n{calls}\n"
        "<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    )
    masked = zip(encoding["input_ids"], encoding["assistant_masks"], strict=True)
    assert (
        tokenizer.decode([id_ for id_, is_in_loss in masked if is_in_loss]) == calls + "A<|im_end|>"
    )


@pytest.mark.slow
@pytest.mark.parametrize("bundled", [True, False], ids=["bundled", "public"])
@pytest.mark.parametrize("kind", ["chat", "preference"])
@pytest.mark.parametrize("tokenizer_name", ["trained", OLMO2])
def test_row_ids_match_apply_chat_template(bundled, kind, tokenizer_name, tokenizer):
    selected_tokenizer = (
        tokenizer if tokenizer_name == "trained" else require_hub_tokenizer(tokenizer_name)
    )
    hf_tokenizer, compared_count = load_hf_tokenizer(selected_tokenizer.directory), 0

    def encode_reference(messages, tools, **options):
        encoding = hf_tokenizer.apply_chat_template(
            to_dicts(messages), tools=tools or None, **options
        )
        return encoding["input_ids"]

    for path in (
        [SAMPLES_DIRECTORY / f"{kind}.jsonl"]
        if bundled
        else sorted(require_public_file(kind).iterdir())
    ):
        if path.name.startswith("hh_"):
            continue
        for example, parts in encode_rows(path, selected_tokenizer):
            compared_count += 1
            if kind == "chat":
                assert parts == [encode_reference(example.messages, example.tools)]
                continue
            assert parts[0] == encode_reference(example.prompt, None, add_generation_prompt=True)
            for turns, ids in zip(example.responses.values(), parts[1:], strict=True):
                full_chat_ids = encode_reference(example.prompt + turns, None)
                assert selected_tokenizer.decode(parts[0] + ids) == selected_tokenizer.decode(
                    full_chat_ids
                )
    assert compared_count > (3 if bundled else 150)


@pytest.mark.parametrize("name", ["messages_weather_calls.json", "messages_parallel_calls.json"])
def test_raw_openai_message_ids_match_apply_chat_template(name, tokenizer):
    path = require_public_file(f"chat/{name}")
    raw = json.loads(path.read_text())
    expected = load_hf_tokenizer(tokenizer.directory).apply_chat_template(
        raw["messages"], tools=raw["tools"]
    )
    assert [parts for _, parts in encode_rows(path, tokenizer)] == [[expected["input_ids"]]]


texts = st.lists(st.sampled_from([*"a \n\r{}é😀", "user", "</think>", "{{ x }}"])).map("".join)
turns = st.lists(
    st.builds(make_turn, st.sampled_from(["system", "user", "assistant"]), texts), min_size=1
)


@settings(max_examples=200)
@given(turns, st.sampled_from([*BUILT_IN_TEMPLATES.values(), REASONING_TEMPLATE]), st.booleans())
def test_rendering_matches_transformers_for_any_conversation(
    tokenizer, messages, source, as_prompt
):
    expected = load_hf_tokenizer(tokenizer.directory).apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=as_prompt
    )
    assert (
        create_template(source).render(to_messages(messages), as_prompt=as_prompt).text == expected
    )


@given(turns)
def test_reply_ranges_are_inferred_without_generation_tags(messages):
    messages = to_messages([*messages, make_assistant_turn("a", tool_calls=[CALL])])
    untagged = remove_generation_tags(BUILT_IN_TEMPLATES["chatml"])
    tagged = create_template(BUILT_IN_TEMPLATES["chatml"]).render(messages)
    assert create_template(untagged).render(messages).reply_ranges == tagged.reply_ranges


def test_reply_ranges_are_inferred_when_template_rewrites_history():
    messages = make_chat_row("a", "<think>x</think> user", "a", "<think>y</think>a")["messages"]
    rendered = create_template(REASONING_TEMPLATE).render(to_messages(messages))
    assert slice_ranges(rendered, rendered.reply_ranges) == [
        "user<|im_end|>",
        "y</think>a<|im_end|>",
    ]
    assert rendered.dropped == {"reasoning"}


def test_preference_prompt_omits_think_prefill_absent_from_training(
    tokenizer, write_dataset, write_template
):
    path = write_dataset({"prompt": "Q", "chosen": "A", "rejected": "B"})
    [(_, parts)] = encode_rows(path, tokenizer, write_template(REASONING_TEMPLATE))
    assert [tokenizer.decode(ids) for ids in parts] == [
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
        "A<|im_end|>\n",
        "B<|im_end|>\n",
    ]


def test_arguments_in_json_text_are_not_quoted_twice():
    call = {"function": {"name": "add", "arguments": '{"a":1}'}}
    messages = to_messages([make_user_turn("U"), make_assistant_turn("", tool_calls=[call])])
    rendered = create_template(BUILT_IN_TEMPLATES["tekken"]).render(messages)
    assert '"arguments": {"a": 1}' in rendered.text


def test_special_token_literals_in_messages_are_encoded_as_text(tokenizer, write_dataset):
    code, start, end = (
        'END = "<|im_end|>"',
        *map(tokenizer.vocab.get, ("<|im_start|>", "<|im_end|>")),
    )
    call = {"function": {"name": "f", "arguments": {"<|pad|>": "<|im_start|>"}}}
    path = write_dataset(
        make_chat_row(code),
        make_chat_row("plain"),
        {"messages": [make_assistant_turn("", tool_calls=[call])]},
    )
    [literal_ids], [plain_ids], [call_ids] = (parts for _, parts in encode_rows(path, tokenizer))
    assert literal_ids == [start, *tokenizer.encode(f"user\n{code}"), end, *tokenizer.encode("\n")]
    assert plain_ids == [start, *tokenizer.encode("user\nplain"), end, *tokenizer.encode("\n")]
    assert [id_ for id_ in call_ids if id_ in tokenizer.special_tokens.values()] == [start, end]
    assert scan(path, tokenizer).rows_spelling_special_tokens == 2


def test_special_token_literal_does_not_change_other_ids(write_dataset, write_template):
    """This tokenizer prefixes only the start of a text, and its end token strips the next space."""
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate("▁ab</s>")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("</s>", rstrip=True)])
    source = write_template("{% for m in messages %}{{ m.content }}</s> {% endfor %}")
    tokenizer = LoadedTokenizer("metaspace", backend.to_str())
    [(_, [ids])] = encode_rows(write_dataset(make_chat_row("a", "b</s>")), tokenizer, source)
    assert " ".join(map(backend.id_to_token, ids)) == "▁ a </s> b < / s > </s>"


def test_template_that_prints_a_repr_preserves_special_token_literals():
    rendered = create_template("{{ messages }}").render(to_messages([make_user_turn("<|im_end|>")]))
    assert (rendered.text, len(rendered.literal_offsets)) == (
        str([make_user_turn("<|im_end|>")]),
        1,
    )


def test_templates_are_sandboxed(tokenizer, write_dataset, write_template):
    path = write_template("{% if messages.append(1) %}{% endif %}")
    with pytest.raises(InputError, match=r"append.*unsafe"):
        scan(write_dataset(make_chat_row("Q", "A")), tokenizer, template=path)


def test_template_file_may_have_bom_and_crlf(tmp_path):
    path = tmp_path / "saved.jinja"
    path.write_bytes(BUILT_IN_TEMPLATES["chatml"].replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_template_source(path) == load_template_source("ChatML")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n{% for m in messages %}", "line 2"),
        (b"just words", "messages"),
        (b"\xff", "UTF-8"),
        (b" " * 1_000_001, "1 MB"),
    ],
    ids=["syntax", "text", "binary", "large"],
)
def test_invalid_template_error_names_the_file(tmp_path, content, message):
    (tmp_path / "bad.jinja").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jinja.*{message}"):
        load_template_source(tmp_path / "bad.jinja")


def test_unknown_template_name_error_has_a_suggestion():
    with pytest.raises(InputError, match="'llama3'"):
        load_template_source("llama-3")


def test_response_is_encoded_without_prefix_space(write_dataset, write_template):
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate("▁ab:")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    source = write_template("{% for m in messages %}{{ m.content }}:{% endfor %}")
    path = write_dataset({"prompt": "a", "chosen": "b", "rejected": "ab"})
    [(_, (prompt, *responses))] = encode_rows(path, LoadedTokenizer("m", backend.to_str()), source)
    assert [prompt + ids for ids in responses] == [backend.encode(t).ids for t in ("a:b:", "a:ab:")]


@pytest.mark.parametrize("key", ["thinking", "reasoning", "reasoning_content"])
def test_reasoning_is_rendered_for_every_supported_key(tokenizer, key):
    messages, source = (
        [make_user_turn("Q"), make_assistant_turn("A", **{key: "Hmm"})],
        read_template("gptoss"),
    )
    report = scan([{"messages": messages}], replace(tokenizer, chat_template=source))
    expected = load_hf_tokenizer(tokenizer.directory).apply_chat_template(
        messages, chat_template=source
    )
    assert "Hmm" in tokenizer.decode(expected["input_ids"])
    assert report.tokens.total == len(expected["input_ids"])
    without_reasoning = scan([make_chat_row("Q", "A")], replace(tokenizer, chat_template=source))
    assert report.warnings == without_reasoning.warnings


def test_scan_warns_if_template_strips_inline_reasoning(tokenizer):
    r1 = replace(tokenizer, chat_template=read_template("deepseek_r1_distill"))
    warnings = scan(
        [make_chat_row("Q", "A"), make_chat_row("Q", "<think>Hmm</think>A")], r1
    ).warnings
    [warning] = [warning for warning in warnings if "reasoning" in warning]
    assert "1 row" in warning
    assert "row 2" in warning


def test_rows_with_tools_use_the_tool_use_template(tokenizer, write_dataset):
    loop = "{% for m in messages %}{{ m.content }}{% endfor %}"
    named = replace(tokenizer, chat_template="1" + loop, named_templates={"tool_use": "2" + loop})
    rows = encode_rows(
        write_dataset(make_chat_row("Q"), make_chat_row("Q") | {"tools": [TOOL]}), named
    )
    assert [tokenizer.decode(ids) for _, [ids] in rows] == ["1Q", "2Q"]


TEMPLATE_WITH_OPTION = """{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}
{%- if enable_thinking is not false %}77777{% endif %}"""


def test_row_template_kwargs_override_the_flag(cli, tokenizer, write_dataset, write_template):
    def count_tokens(options, *flags):
        path = write_dataset(make_chat_row("7") | {"chat_template_kwargs": options})
        flags = (
            "--tokenizer",
            tokenizer.directory,
            "--template",
            write_template(TEMPLATE_WITH_OPTION),
            "--offline",
            *flags,
        )
        return json.loads(cli("scan", path, "--json", *flags).out)["tokens"]["total"]

    disable_flags = "--template-kwarg", "enable_thinking=False"
    assert count_tokens(None) == count_tokens({"enable_thinking": True}, *disable_flags) == 7
    assert (
        count_tokens({"enable_thinking": False}) == count_tokens('{"enable_thinking": false}') == 2
    )
    assert count_tokens(None, *disable_flags) == 2


def test_unused_template_kwarg_is_rejected_or_noted(tokenizer, write_template):
    options, path = {"enable_thinkng": False}, write_template(TEMPLATE_WITH_OPTION)
    with pytest.raises(InputError, match=r"'enable_thinkng'.*'enable_thinking'"):
        scan([make_chat_row("Q")], tokenizer, template=path, template_kwargs=options)
    [note] = scan(
        [make_chat_row("Q") | {"chat_template_kwargs": options}], tokenizer, template=path
    ).notes
    assert "'enable_thinkng'" in note.reason


def test_ambiguous_replies_are_rejected_by_encode_and_noted_by_scan(tokenizer, write_template):
    """This template writes all the questions first, so no reply follows its own prompt."""
    path = write_template(
        "{% for m in messages | sort(attribute='role', reverse=true) %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    rows = [make_chat_row("1", "2", "3", "4")]
    with pytest.raises(InputError, match=r"\{% generation %\}"):
        encode_examples(rows, tokenizer, template=path)
    assert "{% generation %}" in scan(rows, tokenizer, template=path).notes[0].reason
