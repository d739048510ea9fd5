# Code, prose and chat, weighted by fraction of bytes. Counts are cached per source, so changing
# a weight doesn't reread any data.
#   python main.py --config train/mixture.yaml --run-eval
dataset:
  - name: code
    hf_path: tokyotech-llm/swallow-code-v2
    subset: swallowcode-v2
    text_field: improved_code
    max_samples: 50_000
    weight: 0.7
  - name: prose
    hf_path: HuggingFaceFW/fineweb-edu
    subset: sample-10BT
    max_bytes: 100MB
    weight: 0.2
  - name: chat
    hf_path: HuggingFaceH4/ultrachat_200k
    split: train_sft
    kind: chat
    max_bytes: 50MB
    weight: 0.1
output:
  output_dir: artefacts/mixture
