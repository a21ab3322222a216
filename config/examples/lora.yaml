# Tunes an instruction model on your chats, with LoRA: --set data.train=FILE
model:
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data: {train: [chats.jsonl], sequence_length: 512, validation_fraction: 0.02}
training: {steps: 30, global_batch_size: 4}
optimizer: {adamw: {learning_rate: 5.0e-4}}
schedule: {warmup_steps: 3}
evaluation: {every_steps: 10}
output_dir: ../../runs/lora
