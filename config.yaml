# The default run: `python main.py --run-eval`. Every key but the source has a default, shown here.
# Override any of them with --set, as in `--set training.vocab_size=49152`.

dataset:                                   # or a list of weighted sources: see train/mixture.yaml
  hf_path: tokyotech-llm/swallow-code-v2   # a Hub dataset; or `path:` files, directories, globs or URLs
  subset: swallowcode-v2                   # the dataset's config name
  split: train
  data_dir: null                           # a subdirectory of the dataset
  revision: null                           # a commit or tag; the manifest records the commit read
  text_field: improved_code                # default: text; a list of fields is concatenated
  kind: text                               # text, chat (its message text) or counts (a word-count table)
  format: auto                             # or jsonl, json, parquet, arrow, csv, tree
  include: []                              # globs that files in a directory must match: ["*.py"]
  exclude: []                              # globs to exclude: ["tests/**"]
  gitignore: true                          # exclude files that a source tree's .gitignore files match
  notebooks: cells                         # read a notebook's cells; raw reads its JSON
  max_bad_share: 0.05                      # the maximum fraction of unreadable records before the run fails
  clean: auto                              # filters: auto is all for a tree and secrets for data files; or true, false,
                                           # or a list from duplicates (deduplication), generated, data, secrets
  shuffle: true                            # sample from across the source; false reads from its start
  seed: 42
  max_samples: 50_000                      # documents, about 1.7 GB to download; default: no limit
  max_bytes: null                          # bytes of text, as in 2GB; default: no limit
  holdout: 0.01                            # the fraction held out for evaluation; 0 trains on everything
  holdout_by: null                         # hold out entire groups: a field name, or `folder` for a tree's directories
  holdout_max_bytes: 10MB                  # the maximum size of the saved hold-out
  fallback: installed-python               # the corpus to train on if the source is unreachable; default: none
  connections: 16                          # concurrent range requests to a remote source
  retry_seconds: 300                       # the timeout for retrying a failed read

training:
  vocab_size: 32_768                       # the total of special tokens, the 256 bytes and merges
  min_frequency: 2                         # the minimum count for a pair to be merged
  max_token_length: null                   # the maximum token length in bytes, inclusive
  splitter: qwen2                          # the pre-tokenizer: gpt2, starcoder, qwen2, llama3, o200k, deepseek or editor
  regex: null                              # a custom pre-tokenizer regex, which overrides `splitter`
  normalizer: null                         # nfc, nfd, nfkc or nfkd; changes code, so it is lossy
  special_tokens:                          # ids from 0, in this order
    - <|endoftext|>
    - <|fim_prefix|>
    - <|fim_middle|>
    - <|fim_suffix|>
    - <|fim_pad|>
    - <|repo_name|>
    - <|file_sep|>
    - <|pad|>
    - <|im_start|>
    - <|im_end|>
  reserved_tokens: 0                       # unassigned special tokens: <|reserved_0|> and so on
  eos_token: <|endoftext|>                 # also the BOS id, which is never added
  pad_token: <|pad|>
  chat_template: chatml                    # chatml, tekken, tekken-spaced, llama3, hh or a Jinja file
  superwords: 0                            # the number of final merges that may span words
  superword_mode: full                     # conservative never merges operators with operands
  superword_sample_bytes: 50MB             # the size of the sample that superwords are learned from
  engine: fast                             # or reference: tokenizers' own BpeTrainer
  workers: null                            # default: all available CPU cores
  scheduler: null                          # a Dask scheduler for distributed counting: tcp://host:8786
  checkpoint_seconds: 20                   # the interval between checkpoints of the counts, for resuming
  memory_limit: 2GB                        # above this, counts spill to disk; never changes the result
  max_words: 10_000_000                    # merges are learned from this many most frequent words

eval:
  suite: eval/default.yaml                 # the evaluation suite for --run-eval

output:
  output_dir: artefacts
  exports: []                              # formats to export on every run: tiktoken, gguf
  push_to_hf_hub: false                    # the token comes from --hub-token, HF_TOKEN or your login
  hub_repo_id: null                        # as in your-name/code-tokenizer
  hub_private: true
