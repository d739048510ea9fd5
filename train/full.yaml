# The full run: 1,000,000 rows of swallow-code-v2, about 31 GB over HTTP for 7.5 GB of code.
# After an interruption, the same command resumes from the last checkpoint.
#   python main.py --config train/full.yaml --run-eval
dataset:
  hf_path: tokyotech-llm/swallow-code-v2
  subset: swallowcode-v2
  split: train
  text_field: improved_code
  max_samples: 1_000_000
training:
  vocab_size: 32_768
output:
  output_dir: artefacts/full
