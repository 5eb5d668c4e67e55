"""Each kind of sentence, in words that no library is known to use, beside a look-alike that the code can cause."""

import pytest

from ci_matrix.diagnosis.logs.first_cause import judge_log
from tests.support.job_logs import red, stamped, step

PCI = "0000:2b:00.0"
OCI = "Error response from daemon: OCI runtime create failed: " + "unable to start the container's process: " * 8
KINDS = {
    "wrong-architecture": [
        ("ValueError: scan runs only on SM90 cards", "TypeError: scan requires Sm90ScanConfig"),
        ("RuntimeError: unsupported GPU arch: gfx1010", "ValueError: unsupported SM90 tile order"),
        ("RuntimeError: scan is SM100-only", "ValueError: SM100 scan does not support a bias"),
        ("RuntimeError: CUDA capability 6.1 is below 7.0", "ValueError: the row count 6 is below 7 on SM90"),
        ("RuntimeError: scan has no kernels for gfx1102", "RuntimeError: gfx1102 scan has no kernels for int8"),
        ("RuntimeError: scan targets SM80 to SM90, got SM120", "ValueError: SM90 scan supports fp16, got int8"),
        ("ValueError: your GPU does not support bf16", "ValueError: your layer does not support bf16"),
    ],
    "driver-too-old": [
        ("scan: CUDA driver is 11040. Minimum requirement is 12000", "CUDA driver call: insufficient memory"),
        ("RuntimeError: scan needs NVIDIA driver >= 560", "RuntimeError: scan needs the CUDA driver headers"),
        ("scan: the NPU firmware does not match", f"amdgpu {PCI}: SMU driver if version not matched"),
        ("scan: driver 470.82 is too old", "scan: the database driver is too old"),
        ("scan: please update the NVIDIA driver", "scan: CUDA call failed; if it recurs, update the driver"),
    ],
    "library-mismatch": [
        ("RuntimeError: scan needs a ROCm 6.2 toolkit", "ValueError: scan needs a CUDA 4D tensor"),
        ("RuntimeError: cuDNN 9.1 or newer is required", "ValueError: a CUDA tensor is required"),
        ("scan: the NCCL library is too old", "scan: requires the NCCL library, which is not installed"),
        ("scan: unsupported PTX ISA version", "scan: unsupported checkpoint version for CUDA"),
    ],
    "driver-lacks-feature": [("scan: cuModuleLoadData returned 222", "scan: cuMemAlloc failed: 222 MiB wanted")],
    "fabric-not-ready": [("scan: cuInit failed, status=802", "scan: cuda_tests failed: 802")],
    "device-memory-error": [
        ("scan: hipStreamSynchronize gave error 214", "scan: hipStreamSynchronize gave error 700"),
        ("scan: GPU 3 had a double-bit ECC error", "GPU 3 uncorrectable memory errors: 0"),
    ],
    "device-lost": [
        (f"nvidia {PCI}: no change from D3cold to D0", f"nvme {PCI}: no change from D3cold to D0"),
        ("scan: NPU 2 has dropped off", "scan: no answer; GPU 2 has dropped off, or a kernel is slow"),
    ],
    "device-needs-reset": [(f"amdgpu {PCI}: ASIC reset failed", f"amdgpu {PCI}: ASIC reset succeeded")],
    "device-start-failed": [
        (f"amdgpu {PCI}: hw_init of block <smu> failed -62", f"amdgpu {PCI}: firmware load x failed with error -2"),
        ("NVRM: cannot initialize GSP", f"amdgpu {PCI}: psp gfx command LOAD_TA(0x1) failed"),
        ("amdgpu: found an invalid ip discovery table", f"amdgpu {PCI}: MES might be in an unrecoverable state"),
        ("modprobe: ERROR: could not insert 'habanalabs'", "RuntimeError: could not insert row into the GPU table"),
        ("scan: open /dev/nvidia-uvm: Input/output error", "scan: open /dev/nvidia-uvm: No such file or directory"),
    ],
    "device-access-lost": [
        ("PermissionError: [Errno 13] Permission denied: '/dev/accel/accel0'", "chmod: /dev/kfd: Permission denied"),
    ],
    "device-busy": [("RuntimeError: NPU 0 is occupied by another container", "RuntimeError: GPU 0 is used by rank 1")],
    "no-device": [("RuntimeError: the amdgpu kernel module is not loaded", "RuntimeError: libamdhip64 is not loaded")],
    "container-runtime-fault": [
        (f"{OCI}no such volume: nvidia_driver_550.54", f"{OCI}no such volume: cuda_cache"),
        (
            f"{OCI}cannot stat /usr/lib/libEGL_nvidia.so.550: no such file",
            f"{OCI}cannot stat /work/cuda/data: no such file",
        ),
        (
            "nvidia-container-cli: mount error: stat failed: /dev/nvidia-modeset: no such file",
            "nvidia-container-cli: mount error: stat failed: /opt/data: no such file",
        ),
    ],
    "collective-timeout": [
        ("RuntimeError: gave up waiting for a peer", "RuntimeError: failed to set the timeout of a peer"),
        ("RuntimeError: barrier timed out (timeout=60)", "RuntimeError: the barrier's timeout must be positive"),
        ("RuntimeError: rank 2 did not arrive within 90 s", "RuntimeError: rank 2 did not finish its shard"),
    ],
    "worker-timeout": [
        ("RuntimeError: the scheduler stopped responding", "worker error; this might cause deadlock"),
        ("scan: the worker's timeout of 60 s was exceeded", "scan: setting the worker's timeout to 60 s"),
        ("scan: heartbeat timeout", "scan: waiting for the worker (timeout 60 s)"),
        ("TimeoutError: no answer from worker 3", "RuntimeError: the worker's download timed out"),
    ],
    "device-timeout": [
        ("RuntimeError: timed out waiting for the device", "RuntimeError: bad size; the GPU hang check may be off"),
        (f"amdgpu {PCI}: fence timeout", f"amdgpu {PCI}: [drm] REG_WAIT timeout 1us"),
        (f"xe {PCI}: TLB invalidation timed out", f"i915 {PCI}: [CRTC:51] flip_done timed out"),
    ],
    "test-timeout": [
        (
            "subprocess.TimeoutExpired: Command './fit' timed out after 60 seconds",
            "subprocess.TimeoutExpired: Command 'git fetch' timed out after 60 seconds",
        ),
    ],
}
WRONG_GPU = "scan: the fused kernel requires SM100"
TORCHRUN = """E0304 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1) local_rank: 0
Traceback (most recent call last):
  File "/bin/torchrun", line 8, in <module>
    sys.exit(main())
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
=========
fit.py FAILED
---------
Failures:
  <NO_OTHER_FAILURES>
---------
Root Cause (first observed failure):
[0]:
  time      : 2026-03-04_00:23:00
  host      : gpu-1
  rank      : 0 (local_rank: 0)
  exitcode  : 1 (pid: 81)
  error_file: <N/A>
  traceback : none
========="""


@pytest.mark.parametrize(("rule", "text", "look_alike"), [(rule, *pair) for rule in KINDS for pair in KINDS[rule]])
def test_a_kind_is_named_and_its_look_alike_is_not(rule, text, look_alike):
    cause = judge_log([red(text)])
    assert cause.rule == rule and cause.verdict != "failed"
    assert judge_log([red(look_alike)]).verdict == "failed"


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        (f"{WRONG_GPU}\n{TORCHRUN}", "mismatch"),
        (f"{WRONG_GPU}\nRuntimeError: the backend's initialization failed", "mismatch"),
        (f"{WRONG_GPU}\nRuntimeError: CUDA error: unspecified launch failure", "mismatch"),
        (f"RuntimeError: no operator fits:\n{WRONG_GPU}", "mismatch"),
        (f"{WRONG_GPU}\nRuntimeError: the loss is nan", "failed"),
        (f"{WRONG_GPU}\nRuntimeError: CUDA out of memory", "failed"),
        (f"KeyError: 'lr'\n{WRONG_GPU}", "failed"),
        (f"RuntimeError: the loss is nan\nstep\nstep\nstep\n{WRONG_GPU}", "failed"),
        (f"RuntimeError: CUDA error: unspecified launch failure\n{WRONG_GPU}\n2 failed in 1s", "failed"),
        ("RuntimeError: CUDA error: unspecified launch failure\ndispatch timeout on rank 3", "failed"),
    ],
)
def test_last_words_explain_only_an_error_that_leaves_its_cause_open(output, verdict):
    assert judge_log([red(output)]).verdict == verdict


@pytest.mark.parametrize("prefix", ["", "RuntimeError: "])
def test_a_runner_that_never_had_a_driver_is_not_blamed(prefix):
    cause = judge_log([red(f"Image: ubuntu-24.04\n{prefix}the NVIDIA driver is not loaded")])
    assert (cause.verdict, cause.unsettled) == ("failed", True)


@pytest.mark.parametrize(("output", "verdict"), [("step 7", "hung"), ("KeyError: 'lr'", "failed")])
def test_the_exit_code_of_timeout_is_a_hang_unless_an_error_came_first(output, verdict):
    log = stamped(step("timeout 1h ./fit", output), "##[error]Process completed with exit code 124.")
    assert judge_log([log]).verdict == verdict
