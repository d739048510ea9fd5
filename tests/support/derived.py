import json

from tokenizers import Tokenizer

from codetok import LoadedTokenizer, load_tokenizer, verify
from tests.support.environment import require_program


def count_tokens(tokenizer, texts):
    return sum(map(len, load_tokenizer(tokenizer).encode_batch(texts)))


def assert_every_runtime_agrees(directory, **options):
    require_program("llama-tokenize")
    result = verify(directory, require=["all"], long_runs=False, **options)
    assert result.passed, result.failures
    return result


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def move_special_tokens_last(directory):
    """Return a backend with added tokens after the model's vocabulary, as in Qwen and Llama 3."""
    base = load_tokenizer(directory)
    spec = json.loads(base.definition)
    spec["model"]["vocab"] = {token: id_ for id_, token in enumerate(base.ordinary_tokens)}
    spec["added_tokens"] = []
    backend = Tokenizer.from_str(json.dumps(spec))
    backend.add_special_tokens(["<|endoftext|>", "<s>"])
    backend.add_tokens(["<tool>"])
    return backend


def wrap_backend(backend):
    return LoadedTokenizer("base", backend.to_str())
