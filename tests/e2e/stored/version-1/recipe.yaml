run:
  dir: version-1
  resume: auto
  from: null
  allow_changes: []
  seed: 1234
  device: cpu
  threads: 1
  deterministic: false
  stall_timeout: 10m
  stop_at_step: 3
model:
  from: null
  family: gpt2
  num_layers: 1
  hidden_size: 8
  num_heads: 2
  num_kv_heads: auto
  head_size: auto
  activation: auto
  ffn_hidden_size: 8
  vocab_size: 11
  max_positions: auto
  positions: auto
  rope_theta: auto
  norm: auto
  norm_eps: auto
  bias: auto
  tie_embeddings: auto
  dropout: 0.1
  attention_dropout: 0.1
  init_std: 0.3
data:
  train: random
  val: null
  val_fraction: 0
  tokenizer: auto
  seq_length: 6
  shuffle: true
train:
  steps: 6
  tokens: null
  global_batch_size: 4
  micro_batch_size: auto
  memory_limit: auto
  precision: auto
  attention: auto
optimizer:
  name: adamw
  lr: 0.03
  betas: [0.9, 0.95]
  eps: 1.0e-08
  weight_decay: 0.1
  clip_grad: 1
  schedule: cosine
  warmup_steps: 0
  decay_end_step: auto
  cooldown_steps: null
  cooldown_shape: linear
  min_lr: auto
parallel:
  tensor: 1
  sequence: auto
  distributed_optimizer: true
stability:
  log_max_logit: true
eval:
  every: 0
  tokens: 20000000
checkpoint:
  every: 30m
  keep: 3
log:
  every: 10
