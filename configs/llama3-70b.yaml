# The architecture of Llama 3 70B, for 20 tokens a parameter, on nodes of eight 80 GB GPUs. Every rank holds an eighth
# of the weights and gradients, which leaves room for sequences of 4,096 tokens.
extends: llama3-8b.yaml
model:
  num_layers: 80
  hidden_size: 8192
  num_heads: 64
  ffn_hidden_size: 28672
data:
  seq_length: 4096
train:
  tokens: 1.4T
  global_batch_size: 1024  # 4,194,304 tokens
optimizer:
  lr: 1.5e-4
parallel:
  tensor: 8
