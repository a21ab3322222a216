# `out` is this job after one epoch, as the first release read its data: with the
# second name of one file, the bad answer and the masked turn all trained.
model: {path: ../v1/start}
data: {train: data, sequence_length: 64, chat_template: plain}
training: {epochs: 1, global_batch_size: 2, precision: fp32}
schedule: {kind: constant}
output_dir: out
