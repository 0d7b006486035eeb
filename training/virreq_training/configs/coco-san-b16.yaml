# SAN's recipe for COCO-Stuff, on 8 GPUs. It starts from OpenAI's CLIP.
network: {family: san}
augmentation: {crop: [640, 640], scales: [0.5, 1.5]} # a short side of 320 to 960
optimiser: {rate: 1.0e-4, head_factor: 1, weight_decay: 1.0e-4, warm_up: 0, power: 0.9, clip: 0.01}
steps: 60000
batch: 32
save_every: 5000
validate_every: 5000
workers: 4
