# GPT-2 with 4,000 more tokens for Python, including FIM tokens. Existing ids are preserved.
#   codetok extend openai-community/gpt2 --add 4000 --fim --config train/extend.yaml
dataset:
  hf_path: tokyotech-llm/swallow-code-v2
  subset: swallowcode-v2
  text_field: improved_code
  max_samples: 50_000
training:
  min_frequency: 2               # the pre-tokenizer and special tokens come from the base tokenizer
output:
  output_dir: artefacts/extended
