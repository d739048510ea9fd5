# Compression and sequence lengths of conversations: `codetok eval --suite chat`.

datasets:
  - name: UltraChat
    kind: chat
    hf_path: HuggingFaceH4/ultrachat_200k
    split: train_sft
    max_samples: 2_000
    # template: chatml                     # the default is each tokenizer's own
    # thresholds:
    #   max_p99_tokens: 4096
