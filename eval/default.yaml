# The default suite of `python main.py --run-eval` and `codetok eval`. docs/evaluation.md lists every key.
# If a Hub dataset is unreachable, a small bundled sample is used instead, and the output reports that.

seed: 0                                    # for sampling, half-splits, cursor positions and the bootstrap

baselines:                                 # any TOKENIZER: a Hub id, a path or tiktoken:NAME
  - openai-community/gpt2
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - allenai/OLMo-2-0425-1B-Instruct

datasets:                                  # the summary's headline reports the first dataset
  - heldout: true                          # the training hold-out; one dataset per source
    max_bytes: 10MB
  - name: HumanEval
    kind: code
    hf_path: openai/openai_humaneval
    split: test
    text_field: [prompt, canonical_solution]
  - name: UltraChat
    kind: chat
    hf_path: HuggingFaceH4/ultrachat_200k
    split: train_sft
    max_samples: 500
  - sample: parallel                       # one passage in eight languages

# A missed threshold makes the run exit with status 1:
# thresholds:
#   max_round_trip_failures: 0
#   max_missing_fim_tokens: 0
#   max_unreachable_tokens: 0
