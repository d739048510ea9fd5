# StarCoder's pre-tokenizer: single digits, then GPT-2's regex. llama.cpp calls it `smollm`.
#   python main.py --config train/starcoder.yaml --run-eval
dataset:
  hf_path: tokyotech-llm/swallow-code-v2
  subset: swallowcode-v2
  split: train
  text_field: improved_code
  max_samples: 50_000
training:
  splitter: starcoder
output:
  output_dir: artefacts/starcoder
