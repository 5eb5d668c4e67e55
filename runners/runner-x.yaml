# Like the machine on which DeepSpeed's nightly hung, once its image moved to 1.20.0.
kind: gaudi
model: HL-225
devices: 8
labels: [self-hosted, intel, gaudi2]
driver: 1.18.0
firmware: 1.18.0
