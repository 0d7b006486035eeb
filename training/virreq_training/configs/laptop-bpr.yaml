# A small refiner of outlines for a CPU.
network: {family: bpr, width: 16, side: 64, sizing: {short_side: 512, long_side: 768}}
start: {weights: timm/resnet18.a1_in1k, licence: Apache-2.0}
augmentation: {crop: [384, 384], scales: [0.7, 1.2], jitter: 0.5}
boundaries: {cells: [3, 20]}
frozen: [conv1, bn1, layer1, layer2]
optimiser: {rate: 5.0e-3, head_factor: 1, weight_decay: 0.05, warm_up: 0.03, clip: 5}
steps: 2000
batch: 4
validate_every: 1000
