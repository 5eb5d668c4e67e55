kind: cuda
model: H100
devices: 8
labels: [self-hosted, h100]
driver: 570.124.06
