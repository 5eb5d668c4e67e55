kind: gaudi
match: gaudi-pool-*
model: HL-225
devices: 8
labels: [self-hosted, gaudi2, upgraded]
driver: 1.20.0
firmware: 1.20.0
ssh: ci@gaudi-pool-1.example
