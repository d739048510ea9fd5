"""Default settings of transformers' tokenizer classes, which apply when no file sets them.

For example, GPT-2's files name no EOS token. codetok saves tokenizers with a class that has no
defaults, so it must write these settings explicitly.
"""

import re

from codetok.tokenizer.special_tokens import END_OF_TEXT

GPT2_FAMILIES = ("gpt2", "codegen", "gptneo", "gptj", "gptbigcode", "starcoder2", "opt", "phi")
ROBERTA_FAMILIES = ("roberta", "bart", "longformer", "led")
QWEN_FAMILIES = ("qwen2", "qwen2moe", "qwen3", "qwen3moe")
_NEOX_FAMILIES = ("gptneox", "mamba", "mamba2", "falconmamba", "mpt", "olmo", "olmoe", "rwkv")
_GEMMA_FAMILIES = ("gemma", "gemma2", "gemma3", "gemma3text")
LEFT_PADDING_FAMILIES = ("llama", "codellama", "cohere", "cohere2", *_GEMMA_FAMILIES)
_BERT_FAMILIES = ("bert", "distilbert", "electra", "convbert", "layoutlm", "squeezebert")

_GPT2_TOKENS = dict.fromkeys(("bos", "eos", "unk"), END_OF_TEXT)
_LLAMA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_GEMMA_TOKENS = {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_T5_TOKENS = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
DEFAULT_NAMED_TOKENS = {
    **dict.fromkeys((*GPT2_FAMILIES, "whisper"), _GPT2_TOKENS),
    **dict.fromkeys((*ROBERTA_FAMILIES, "xlmroberta", "mvp", "blenderbot"), _ROBERTA_TOKENS),
    **dict.fromkeys(QWEN_FAMILIES, dict.fromkeys(("eos", "unk", "pad"), END_OF_TEXT)),
    **dict.fromkeys(_NEOX_FAMILIES, _GPT2_TOKENS | {"pad": "<|padding|>"}),
    **dict.fromkeys(_BERT_FAMILIES, _BERT_TOKENS),
    **dict.fromkeys(("llama", "codellama"), _LLAMA_TOKENS),
    **dict.fromkeys(_GEMMA_FAMILIES, _GEMMA_TOKENS),
    **dict.fromkeys(("t5", "mt5"), _T5_TOKENS),
    "deberta": _BERT_TOKENS | {"bos": "[CLS]", "eos": "[SEP]"},
    "mpnet": _ROBERTA_TOKENS | {"unk": "[UNK]"},
}


def parse_family(class_or_type: str) -> str:
    """Return the family name, such as `gptneox` for `GPTNeoXTokenizerFast` or `gpt_neox`."""
    return re.sub(r"[_-]|tokenizer(fast)?$", "", class_or_type.lower())


def get_default_named_tokens(family: str, tokens: dict[str, int]) -> dict[str, str]:
    """Return the family's default settings, such as `eos_token`, whose token is in `tokens`."""
    names = DEFAULT_NAMED_TOKENS.get(family, {})
    return {f"{role}_token": token for role, token in names.items() if token in tokens}


def get_default_settings(family: str, added_tokens: dict[str, int]) -> dict[str, str]:
    padding_settings = {"padding_side": "left"} if family in LEFT_PADDING_FAMILIES else {}
    return get_default_named_tokens(family, added_tokens) | padding_settings
