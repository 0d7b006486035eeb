extends: ade20k-segformer-b0
network: {encoder: mit_b5}
start: {weights: nvidia/mit-b5}
