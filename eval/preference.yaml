# Compression and sequence lengths of preference pairs: `codetok eval --suite preference`.

datasets:
  - name: HH helpful
    kind: preference
    hf_path: Anthropic/hh-rlhf
    data_dir: helpful-base
    split: test
    # thresholds:
    #   max_p99_tokens: 1024
