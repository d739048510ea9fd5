# Five vocabulary sizes from one merge run, with a recommendation for a model of this width and depth.
#   codetok sweep --config train/sweep.yaml --sizes 8192,16384,32768,49152,65536 --width 2048 --depth 24
dataset:
  hf_path: tokyotech-llm/swallow-code-v2
  subset: swallowcode-v2
  text_field: improved_code
  max_samples: 50_000
  holdout: 0.02                  # the sizes are compared on this text
output:
  output_dir: artefacts          # the counts are cached here; results are saved in artefacts/sweep
