kind: cuda
group: gpus
labels: [self-hosted, h100]
model: NVIDIA H100 80GB HBM3
devices: 8
driver: 550.90.07
firmware: 96.00.11.00.0A
