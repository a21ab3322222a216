# `out` is this job after 6 steps on two sharded workers, in format version 1.
# unbroken.json has the losses of 12 steps with no stop.
model: {path: start}
data:
  train:
    - {path: notes.txt, weight: 2}
    - {path: pairs.jsonl, weight: 1}
  sequence_length: 16
  validation_fraction: 0.1
training: {steps: 6, global_batch_size: 4, precision: fp32}
optimizer: {adamw: {learning_rate: 0.02}}
schedule: {kind: constant}
output_dir: out
