# Teaches a model which answers you prefer, with LoRA: --set data.train=FILE
# To train every weight, remove `lora` and use a rate of about 1e-6.
model:
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data: {train: [pairs.jsonl], sequence_length: 512, validation_fraction: 0.1}
training: {objective: dpo, dpo: {beta: 0.1}, epochs: 1, global_batch_size: 8}
optimizer: {adamw: {learning_rate: 5.0e-5, weight_decay: 0}}
schedule: {warmup_fraction: 0.1}
evaluation: {every_steps: 20}
output_dir: ../../runs/dpo
