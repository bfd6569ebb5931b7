# GPT-2 124M on 10 billion tokens of FineWeb, with the hyperparameters of llm.c's scripts/run_gpt2_124M.sh.
# The shards are those that llm.c's dev/data/fineweb.py writes.
model:
  family: gpt2
  num_layers: 12
  hidden_size: 768
  num_heads: 12
  vocab_size: 50257
data:
  train: data/fineweb10B/fineweb_train_*.bin
  val: data/fineweb10B/fineweb_val_*.bin
  seq_length: 1024
train:
  steps: 18865
  global_batch_size: 512  # 524,288 tokens
optimizer:
  lr: 6e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  warmup_steps: 700
  min_lr: 0
eval:
  every: 250
  tokens: 10_485_760
