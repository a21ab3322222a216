# For `lockstep plan config/examples/llama-13b.yaml --gpu a100-80gb`. The plan
# chooses the micro-batch size, sharding and recomputation.
model: {preset: llama-13b}
data:
  train: [shards/*.bin]
  sequence_length: 4096
training: {steps: 10000, global_batch_size: 256}
schedule: {kind: cosine, warmup_steps: 500}
resources: {workers: 8}
output_dir: ../../runs/llama-13b
