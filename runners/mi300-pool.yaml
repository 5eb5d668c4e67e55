kind: rocm
model: MI300X
devices: 8
match: mi300-* # a pool of like machines
labels: [self-hosted, mi300]
driver: 6.14.14 # the amdgpu module of driver release 30.10
