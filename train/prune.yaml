# OLMo 2 pruned to the 32,768 tokens most useful for Python. Ids change: see id_map.json in the output.
#   codetok prune allenai/OLMo-2-0425-1B-Instruct --to 32768 --config train/prune.yaml
dataset:
  hf_path: tokyotech-llm/swallow-code-v2
  subset: swallowcode-v2
  text_field: improved_code
  max_samples: 50_000
output:
  output_dir: artefacts/pruned
