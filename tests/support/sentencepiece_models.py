"""Real SentencePiece models from the mistral-common package, and small trained ones."""

import io
import shutil
from functools import cache

import sentencepiece

from codetok import Encoder, load_tokenizer
from codetok.encoding.encoder import uses_kernels
from tests.support.corpora import read_stdlib_documents
from tests.support.environment import require_package_file

MODELS = ["v1", "v2", "v3", "v7"]


def get_mistral_path(version):
    (path,) = require_package_file("mistral_common", "data").glob(f"*.model.{version}")
    return path


@cache
def load_mistral(version="v1"):
    return load_tokenizer(get_mistral_path(version))


def write_mistral_directory(directory, version="v1"):
    directory.mkdir()
    shutil.copy(get_mistral_path(version), directory / "tokenizer.model")
    return directory


def load_sentencepiece(path):
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def train_sentencepiece(path, **options):
    settings = {
        "model_type": "bpe",
        "vocab_size": 900,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "minloglevel": 2,
    }
    lines = [line for text in read_stdlib_documents(8) for line in text.splitlines()]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, **settings | options
    )
    path.write_bytes(model.getvalue())
    return path


def create_kernel_encoder(tokenizer):
    """Return an encoder that has been warmed up enough to use the compiled kernels."""
    encoder = Encoder(tokenizer)
    encoder.encode_batch(["a" + "\n" * 999] * 5000)
    assert uses_kernels(encoder)
    return encoder
