# Tunes an 8B model on a dataset from the Hub, on one GPU of 24 GB.
model:
  hub: Qwen/Qwen3-8B
  quantize: nf4
  lora: {rank: 16, alpha: 32}
data:
  train: [{hub: tatsu-lab/alpaca, format: alpaca}]
  sequence_length: 2048
  validation_fraction: 0.02
training: {epochs: 1, global_batch_size: 8}
optimizer: {adamw: {learning_rate: 2.0e-4, weight_decay: 0}}
schedule: {warmup_fraction: 0.05}
output_dir: ../../runs/qlora
