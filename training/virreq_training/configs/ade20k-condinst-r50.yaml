# The paper's Type-II recipe for ADE20K (the 2021 release), on 8 GPUs.
extends: cpp-condinst-r50
network:
  sizing: {short_side: 640, long_side: 2560, enlarge: true}
knowledge: ade20k
data: [{format: ade20k, split: train}]
validation: [{format: ade20k, split: val}]
augmentation: {crop: [640, 640], scales: [0.5, 2]} # a short side of 320 to 1,280
optimiser: {warm_up: 0.025} # 1,000 steps
steps: 40000
batch: 16
validate_every: 10000
