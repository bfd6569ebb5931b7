# GPT-2 1.5B on random tokens, for timing a GPU.
extends: gpt2-124m.yaml
model:
  num_layers: 48
  hidden_size: 1600
  num_heads: 25
optimizer:
  lr: 2e-4
