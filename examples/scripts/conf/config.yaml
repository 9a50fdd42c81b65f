seed: 0
epochs: 3
out: out

model:
  _target_: rings.make_network
  width: 64

optimizer:
  _target_: torch.optim.Adam
  lr: 0.001

hydra:
  run:
    dir: ${out}
  job:
    chdir: true
