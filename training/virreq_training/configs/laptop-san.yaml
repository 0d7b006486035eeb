# A small SAN for a CPU, beside the whole of CLIP ViT-B/16.
network:
  family: san
  width: 144
  blocks: 5
  queries: 20
  head_width: 96
  sizing: {short_side: 288, long_side: 512, enlarge: true}
augmentation: {crop: [352, 288], scales: [1, 1.3], jitter: 0.5}
san: {points: 1536, stride: 2, clip_positions: false}
optimiser: {rate: 1.0e-3, head_factor: 1, weight_decay: 1.0e-4, warm_up: 0.05, power: 0.9, clip: 1}
steps: 1200
batch: 3
save_every: 300
validate_every: 300
