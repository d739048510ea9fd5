# A directory of your own code, with one document per file. Change `path`, then:
#   python main.py --config train/local.yaml --run-eval
dataset:
  path: .
  include: ["*.py", "*.pyi", "*.js", "*.ts", "*.go", "*.rs", "*.java", "*.c", "*.h", "*.cpp", "*.md"]
  exclude: ["build/", "dist/", "*.min.js"]
  holdout: 0.05
training:
  vocab_size: 8_192    # one repository rarely has enough text for a larger vocabulary
output:
  output_dir: artefacts/local
