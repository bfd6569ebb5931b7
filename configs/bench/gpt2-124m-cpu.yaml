# GPT-2 124M on random tokens, with a batch small enough for timing a CPU.
extends: gpt2-124m.yaml
data:
  seq_length: 64
train:
  global_batch_size: 4
