kind: rocm
labels: [self-hosted, mi300]
model: AMD Instinct MI300X
devices: 2
driver: 6.12.12
firmware: "113-A1"
