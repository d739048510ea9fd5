# The last 6,500 merges may span words inside a line. Read docs/superwords.md for the trade-offs.
#   python main.py --config train/superwords.yaml --run-eval
dataset:
  hf_path: tokyotech-llm/swallow-code-v2
  subset: swallowcode-v2
  text_field: improved_code
  max_samples: 50_000
training:
  vocab_size: 32_768
  superwords: 6_500
  superword_mode: full           # conservative never merges operators with operands
  superword_sample_bytes: 50MB
output:
  output_dir: artefacts/superwords
