# The job that grpo.py sends its steps to.
model:
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data: {sequence_length: 256}
training: {objective: policy, steps: 10, precision: fp32}
optimizer: {adamw: {learning_rate: 5e-4}}
export: {merged: false}
output_dir: runs/grpo
