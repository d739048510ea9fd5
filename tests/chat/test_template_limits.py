"""Resource limits on chat templates and on conversation size."""

import re
from dataclasses import replace

import pytest

from codetok import InputError, scan
from codetok.messages.templates.render import MAX_CONVERSATION_CHARACTERS
from tests.support.chats import CALL, make_assistant_turn, make_chat_row, make_user_turn

LOOP = "{% for m in messages %}{{ m.content }}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(x='ab') %}{% for i in range(99) %}{% set n.x = VALUE %}{% endfor %}"
)
INVALID_TEMPLATES = {
    "loops": (
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "steps",
    ),
    "calls": (
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "steps",
    ),
    "repeating": ('{{ "x " * 50000000 }}', "characters"),
    "doubling": (DOUBLING.replace("VALUE", "n.x + n.x"), "characters"),
    "doubling in a filter": (DOUBLING.replace("VALUE", "(n.x ~ n.x) | trim"), "characters"),
    "padding": ("{{ 'x'.ljust(10 ** 10) }}", "characters"),
    "indenting": ("{{ messages | tojson(indent=10 ** 10) }}", "characters"),
    "formatting": ("{{ '%9999999999s' % 'x' }}", "characters"),
    "powers": ("{{ 9 ** (9 ** 9) }}", "10,?000 bits"),
    "surrogate": (r"{{ '\ud83d' }}", "surrogate"),
    "nesting": ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "nest(ed|ing)"),
    "division": ("{{ 1 / 0 }}", "division by zero"),
    "dict methods": ("{{ dict.update(messages[0], a=1) }}", "no attribute 'update'"),
    "namespace": ("{% set n = namespace(__html__=1) %}", "__html__"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "message"), INVALID_TEMPLATES.values(), ids=INVALID_TEMPLATES)
def test_broken_or_over_limit_template_is_rejected(tokenizer, write_template, source, message):
    with pytest.raises(InputError, match=rf"template\.jinja.*{message}"):
        scan([make_chat_row("Q", "A")], tokenizer, template=write_template(LOOP + source))
    with pytest.raises(InputError, match=message):
        scan([make_chat_row("Q", "A")], replace(tokenizer, chat_template=LOOP + source))


def test_train_rejects_unrenderable_template_before_training(
    cli, write_dataset, write_template, tmp_path
):
    setting = f"training.chat_template={write_template(LOOP + '{{ 1 / 0 }}')}"
    result = cli("train", "--data", write_dataset("x = 1"), "--offline", "--set", setting)
    assert result.status == 2
    assert "template.jinja" in result.err
    assert "division by zero" in result.err
    assert not list(tmp_path.rglob("tokenizer.json"))


def test_template_limits_scale_with_conversation_size(tokenizer, write_template, monkeypatch):
    monkeypatch.setattr("codetok.messages.templates.metering.MAX_STEPS", 10)
    monkeypatch.setattr("codetok.messages.templates.metering.MAX_CHARACTERS", 10)
    assert (
        scan(
            [make_chat_row(*["7" * 50] * 200)], tokenizer, template=write_template(LOOP)
        ).tokens.max
        == 10_000
    )


def test_row_with_too_many_turns_for_a_quadratic_template_is_skipped(tokenizer, write_template):
    template = write_template(
        LOOP + "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}"
    )
    report = scan(
        [make_chat_row("Q", "A"), make_chat_row(*"7" * 2000)], tokenizer, template=template
    )
    assert report.rows == 1
    [skipped] = report.skipped_by_reason
    assert "turns" in skipped.reason
    assert skipped.places[0].endswith("row 2")


def test_oversized_conversation_is_skipped_for_any_field(tokenizer):
    oversized_text = "7" * (MAX_CONVERSATION_CHARACTERS + 1)
    call_turn = make_assistant_turn(
        "", tool_calls=[CALL | {"function": {"name": "f", "arguments": oversized_text}}]
    )
    chats = [
        make_chat_row("Q", "A"),
        make_chat_row("Q", oversized_text),
        {"messages": [make_user_turn("Q"), call_turn]},
    ]
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    pairs = [pair, pair | {"prompt": oversized_text}, pair | {"rejected": oversized_text}]
    for rows, template in ((chats, "chatml"), (pairs, "chatml"), (pairs, "hh")):
        [skipped] = scan(rows, tokenizer, template=template).skipped_by_reason
        assert skipped.rows == 2
        assert re.search("4,?000,?000", skipped.reason)
