# For code completion: tokenization is stable at a cursor at the end of a line or after its indent,
# but not at the start of a line. No model is known to have been trained with it. See docs/training.md.
#   python main.py --config train/editor.yaml --run-eval
dataset:
  hf_path: tokyotech-llm/swallow-code-v2
  subset: swallowcode-v2
  split: train
  text_field: improved_code
  max_samples: 50_000
training:
  splitter: editor
output:
  output_dir: artefacts/editor
