kind: gaudi
labels: [self-hosted, gaudi2]
model: HL-225
devices: 8
driver: 1.18.0
firmware: 1.18.0
