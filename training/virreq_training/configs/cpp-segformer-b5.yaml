extends: cpp-segformer-b0
network: {encoder: mit_b5}
start: {weights: nvidia/mit-b5}
