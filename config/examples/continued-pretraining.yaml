# Goes on pretraining a base model on your documents. A fifth of the sequences are
# general text, so that it forgets less.
model: {hub: HuggingFaceTB/SmolLM3-3B-Base}
data:
  train:
    - {path: "documents/*.parquet", weight: 4}
    - {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_records: 500000, weight: 1}
  sequence_length: 4096
  validation_fraction: 0.002
training: {steps: 2000, global_batch_size: 128}
optimizer: {adamw: {learning_rate: 5.0e-5}}
schedule: {kind: wsd, warmup_steps: 100}
output_dir: ../../runs/continued
