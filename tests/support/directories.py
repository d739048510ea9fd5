"""Small tokenizer and model directories, and edited copies of them."""

import json
import shutil

from codetok.common.pretokenizers import QWEN2
from codetok.config import SPECIAL_TOKENS, Training
from codetok.tokenizer.build import build_tokenizer
from codetok.tokenizer.files.gguf import write_gguf
from codetok.tokenizer.files.hf import serialize_trained_tokenizer
from codetok.tokenizer.load import load_tokenizer
from codetok.tokenizer.probes import build_general_probes, flatten_probes


def copy_with_edits(source, directory, spec=None, settings=None, **files):
    """Copy a tokenizer directory, and override top-level keys of its JSON files.

    `spec` updates tokenizer.json, and `settings` updates tokenizer_config.json. `files` writes
    other files: `config_json=text` writes config.json.
    """
    shutil.copytree(source, directory)
    for name, changes in (("tokenizer.json", spec), ("tokenizer_config.json", settings)):
        if changes:
            path = directory / name
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    for name, content in files.items():
        (directory / ".".join(name.rsplit("_", 1))).write_text(content)
    return directory


def write_tokenizer_directory(directory, *merges, pretokenizer=QWEN2, normalizer=None, template=""):
    """Write a tokenizer directory. Each merge is a pair of bytes or a `left|right` string."""
    pairs = [tuple(m.encode().split(b"|")) if isinstance(m, str) else m for m in merges]
    tokenizer = build_tokenizer(pairs, pretokenizer, SPECIAL_TOKENS, normalizer)
    directory.mkdir(parents=True)
    for name, content in serialize_trained_tokenizer(tokenizer, Training(), template).items():
        (directory / name).write_text(content)
    return directory


def build_word_merges(*words):
    """Return merges that build each word from left to right."""
    pairs = (
        (w[:end], w[end : end + 1]) for w in map(str.encode, words) for end in range(1, len(w))
    )
    return list(dict.fromkeys(pairs))


def build_byte_pair_merges():
    """Return a merge for each adjacent byte pair in the probes, so a wrong split changes ids."""
    texts = [text.encode() for text in flatten_probes(build_general_probes())]
    return list(
        dict.fromkeys((t[i : i + 1], t[i + 1 : i + 2]) for t in texts for i in range(len(t) - 1))
    )


def build_safetensors(rows, names=("model.embed_tokens.weight", "lm_head.weight")):
    import numpy as np
    from safetensors.numpy import save

    return save({name: np.zeros((rows, 2), np.float16) for name in names}, {"format": "pt"})


def write_model_directory(source, directory, rows=None, generation=None, **config):
    """Copy a tokenizer directory, and add the weights and config of a matching model."""
    tokenizer = load_tokenizer(source)
    rows = rows or tokenizer.vocab_size
    stop_ids = [tokenizer.vocab[token] for token in ("<|endoftext|>", "<|im_end|>")]
    config = {"model_type": "llama", "vocab_size": rows, "eos_token_id": stop_ids} | config
    copy_with_edits(source, directory, config_json=json.dumps(config))
    (directory / "model.safetensors").write_bytes(build_safetensors(rows))
    if generation is not None:
        (directory / "generation_config.json").write_text(json.dumps(generation))
    return directory


def write_test_gguf(tokenizer, path, pre="qwen2", tensors=0, **changes):
    """Write a GGUF file with the `gguf` library.

    `changes` override the keys `tokenizer.ggml.KEY`, and None removes a key. `tensors` is the
    number of embedding rows.
    """
    import gguf
    import numpy as np

    write_gguf(load_tokenizer(tokenizer), pre, path)
    fields = gguf.GGUFReader(path).fields
    values = {
        key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")
    }
    for key, value in changes.items():
        values[f"tokenizer.{key}" if "template" in key else f"tokenizer.ggml.{key}"] = value
    path.unlink()
    writer = gguf.GGUFWriter(path, "llama")
    adders = {str: writer.add_string, list: writer.add_array, bool: writer.add_bool}
    for key, value in values.items():
        if value is not None:
            adders.get(type(value), writer.add_uint32)(key, value)
    if tensors:
        writer.add_tensor("token_embd.weight", np.zeros((tensors, 1024), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
