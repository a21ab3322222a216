# Tunes gpt-oss-20b on chats, on one GPU of 24 GB. Its experts stay in the 4 bits
# that they are published in, and get adapters like the other linear layers.
model:
  hub: openai/gpt-oss-20b
  lora: {rank: 8}
data:
  train: [chats.jsonl]
  sequence_length: 2048
training: {epochs: 1}
output_dir: ../../runs/experts
