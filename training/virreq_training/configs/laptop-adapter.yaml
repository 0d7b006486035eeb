# New labels for a network that laptop-segformer trained. The first dataset is the old one, the second has the new labels.
extends: laptop-segformer
network: {adapter: {reduction: 1}}
start: {weights: runs/laptop-segformer/checkpoint.safetensors, layout: checkpoint}
data: [{}, {shots: 20, repeat: 16}]
optimiser: {rate: 1.0e-2, head_factor: 1, weight_decay: 0}
steps: 500
