"""Run `verify` and `adapt` on a tiny model of every causal and image-text class of transformers.

python -m benchmarks.architectures [MODEL_TYPE ...]
"""

import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from codetok import extend_tokenizer, load_config, train_tokenizer
from tests.support.architectures import compute_outcome, list_architectures, save_tiny_model
from tests.support.environment import ROOT, require_library


def classify_architecture(model_type, tokenizer, extended_tokenizer):
    """Return the outcome labels to count for `model_type`, and print any unusual outcome."""
    warnings.simplefilter("ignore")
    require_library("torch").set_num_threads(1)
    require_library("transformers").logging.set_verbosity_error()
    require_library("transformers").logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory, "model")
        try:
            model = save_tiny_model(model_type, tokenizer, directory)
        except Exception:
            return ["tiny model could not be built"]
        try:
            outcome = compute_outcome(model_type, model, directory, extended_tokenizer)
        except Exception:
            print(f"WRONG {model_type}: {traceback.format_exc(limit=-1)[-600:]}", flush=True)
            return ["built", "WRONG"]
    if outcome.refusal or outcome.unresized != "failed":
        print(f"{model_type}: {outcome.unresized}; {outcome.refusal or 'adapted'}", flush=True)
    adapted = "adapted and run" if outcome.runs_on_text else "adapted and loaded"
    return ["built", f"unresized: {outcome.unresized}", "refused" if outcome.refusal else adapted]


def main():
    logging.disable(logging.WARNING)
    os.environ["PATH"] = ""  # llama.cpp sees only the tokenizer, which is the same for all.
    with tempfile.TemporaryDirectory() as temp_directory:
        settings = [f"dataset.path={ROOT / 'codetok'}", "training.vocab_size=301"]
        config = load_config(None, [*settings, f"output.output_dir={temp_directory}/tokenizer"])
        tokenizer = train_tokenizer(config).folder
        special_tokens = ["<|one|>", "<|two|>"]
        extended = extend_tokenizer(
            tokenizer, None, config, special=special_tokens, out=f"{temp_directory}/larger"
        )
        (tokenizer / "manifest.json").unlink()
        classify = partial(
            classify_architecture, tokenizer=tokenizer, extended_tokenizer=extended.folder
        )
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            labels = pool.map(classify, sys.argv[1:] or list_architectures())
            counts = Counter(
                label for architecture_labels in labels for label in architecture_labels
            )
    for label, count in sorted(counts.items()):
        print(f"{count:5} {label}")


if __name__ == "__main__":
    main()
