# Code only, with the checks that every code tokenizer should pass: `codetok eval --suite code`.

datasets:
  - heldout: true
  - name: HumanEval
    kind: code
    hf_path: openai/openai_humaneval
    split: test
    text_field: [prompt, canonical_solution]
  - name: MBPP
    kind: code
    hf_path: google-research-datasets/mbpp
    subset: full
    split: test
    text_field: code

thresholds:
  max_round_trip_failures: 0
  max_missing_fim_tokens: 0
  max_unreachable_tokens: 0
