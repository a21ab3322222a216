# A small Llama from random weights, on bytes of text. scripts/demo.sh runs this.
model: {preset: tiny}
data:
  train: [../../docs]
  tokenizer: bytes
  sequence_length: 64
  validation_fraction: 0.02
training: {steps: 1500, global_batch_size: 16}
optimizer: {adamw: {learning_rate: 5.0e-3}}
schedule: {kind: cosine, warmup_steps: 50}
resources: {workers: 2}
evaluation: {every_steps: 250}
output_dir: ../../runs/tiny
