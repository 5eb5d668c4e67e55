"""The vendors' lists of errors: every entry can be found, and means what its vendor says."""

import pytest

from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.diagnosis.logs.messages import Message, Words, likely_phrases, tool_phrases
from ci_matrix.vendors.registry import VENDORS
from tests.support.job_logs import red
from tests.support.samples import read_table

TABLES = [entry for vendor in VENDORS.values() for entry in vendor.rules.messages if "codes" in entry]
FILLINGS = {"...": " x ", "<time>": "0:25:00", "<n>": "7", "<word>": "name", "<at>": "a.cc:7: "}


def filled(text, code=""):
    for wildcard, value in {**FILLINGS, "<code>": f": {code}"}.items():
        text = text.replace(wildcard, value)
    return text


def test_every_phrase_is_found_by_its_words_and_has_a_reason_and_a_next_step():
    for phrase in tool_phrases():
        meaning = phrase.meaning
        is_table = not isinstance(meaning, Message)
        text = filled(phrase.text, next(iter(meaning)) if is_table else "").lower().encode()
        assert phrase.text in [each.text for each in likely_phrases(Words(text))]
        match = phrase.pattern.search(text)
        matched = (
            [*meaning.lookup][:1] if not is_table and meaning.lookup else [each.decode() for each in match.groups()]
        )
        message = phrase.message(matched)
        assert message.reason and message.fix and "{" not in message.reason + message.fix, phrase.text


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table["library"])
def test_every_code_is_known_by_its_number(table):
    for number, (rule, *_) in table["codes"].items():
        cause = judge_log([red(f"RuntimeError: {filled(table['forms'][0], number)}")])
        assert cause.rule == rule and number in cause.reason + cause.rule, number


@pytest.mark.parametrize(
    ("text", "verdict", "rule"),
    [
        # One error, as PyTorch, CuPy, JAX, NCCL, Triton, Numba and C++ wrap it.
        ("torch.AcceleratorError: CUDA error: system not yet initialized", "runner-fault", "fabric-not-ready"),
        ("CUDARuntimeError: cudaErrorSystemNotReady", "runner-fault", "fabric-not-ready"),
        ("XlaRuntimeError: INTERNAL: CUDA_ERROR_SYSTEM_NOT_READY", "runner-fault", "fabric-not-ready"),
        ("ncclUnhandledCudaError: failed.\nLast error:\nCuda failure 802", "runner-fault", "fabric-not-ready"),
        ("gpu1:7:7 [0] init.cc:9 NCCL WARN Cuda failure 802 'x'", "runner-fault", "fabric-not-ready"),
        ("RuntimeError: Triton Error [CUDA]: 802", "runner-fault", "fabric-not-ready"),
        ("solver.cu:41 code=802(cudaErrorSystemNotReady)", "runner-fault", "fabric-not-ready"),
        ("RuntimeError: cuda runtime error (8) : invalid device function", "mismatch", "wrong-architecture"),
        ("pynvml.NVMLError_GpuIsLost", "runner-fault", "device-lost"),
        ("nvidia-container-cli: initialization error: nvml error: driver not loaded", "runner-fault", None),
        (
            "nvidia-container-cli: initialization error: nvml error: driver/library version mismatch",
            "runner-fault",
            None,
        ),
        ("NVRM: Xid (PCI:0000:1a:00): 119, pid=9, Timeout waiting for RPC", "runner-fault", "device-needs-reset"),
        ("NVRM: Xid (PCI:0000:1a:00): 145, RLW Fatal XC1", "runner-fault", "device-link-error"),
        ("NVRM: Xid (PCI:0000:1a:00): 145, RLW Nonfatal XC0", "failed", "failed"),
        ("NVRM: Xid (PCI:0000:1a:00): 31, pid=9, MMU Fault", "failed", "kernel-fault"),
        ("NVRM: Xid (PCI:0000:1a:00): 63, pid=9, Row Remapper", "failed", "failed"),
        ("Xid 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", "failed", "failed"),
        ("RuntimeError: CUDA error: hardware stack error", "failed", "kernel-fault"),
        ("RuntimeError: HIP error: invalid device function", "mismatch", "wrong-architecture"),
        ("Memory access fault by GPU node-2 (Agent handle: 0x55) on address 0x7f", "failed", "kernel-fault"),
        ("Triton Error [ZE]: 0x70000006", "runner-fault", "device-needs-reset"),
        ("RuntimeError: UR backend failed: 4 (UR_RESULT_ERROR_INVALID_VALUE)", "failed", "device-call-failed"),
        ("RuntimeError: synStatus=26 [Generic failure] Device acquire failed.", "runner-fault", "device-busy"),
        ("RuntimeError: synStatus=20 [Device already acquired] Device acquire failed.", "failed", "device-or-code"),
        ("DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 joined.", "hung", "rendezvous-timeout"),
        ("[ERROR] aclrtSetDevice(id) failed: 507033 (main.cpp:98)", "runner-fault", "device-start-failed"),
        ("EI0002: The wait execution of the Notify register times out.", "hung", "collective-timeout"),
        ("NVRM: Xid (PCI:0000:1a:00): 45, Ch 1 caused by previous Xid 149", "runner-fault", "device-link-error"),
        ("nvidia-container-cli.real: detection error: x", "runner-fault", "container-runtime-fault"),
        ("error running hook #0: error running hook: nvidia-container-cli: requirement error", "mismatch", None),
        ("[   12.3] amdgpu 0000:03:00.0: Fatal error during GPU init", "runner-fault", "device-start-failed"),
        ("ValueError: Unknown GPU architecture: gfx1151", "mismatch", "wrong-architecture"),
        ("nvidia-nvswitch2: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 30 LTSSM Fault Up", "runner-fault", None),
        ("nvidia-nvswitch2: SXid (PCI:0000:c5:00.0): 12028, Non-fatal, Link 30", "failed", "failed"),
        ("habanalabs 0000:1a:00.0: Failed to initialize hl2. Device is NOT usable !", "runner-fault", None),
        ("ROCk module is NOT live, possibly no GPU devices", "runner-fault", "no-device"),
        ("EH9999: Inner Error!\nwait for the device failed, runtime result = 107020.", "hung", "device-timeout"),
        ("amdgpu 0000:04:00.0: amdgpu: amdgpu_device_ip_resume failed (-110).", "runner-fault", None),
        ("amdgpu: Unable to open /dev/kfd read-write: Bad address", "runner-fault", "device-start-failed"),
        ("Unable to open /dev/kfd read-write: Permission denied", "runner-fault", "device-access-lost"),
        ("XlaRuntimeError: INTERNAL: Failed to launch: hipError_t(209)", "mismatch", "wrong-architecture"),
        ("nvidia-container-cli: mount error: write error: /sys/fs/cgroup/x", "runner-fault", "container-runtime-fault"),
        ('daemon: error while adding custom device "/dev/davinci3": no such file', "runner-fault", "no-device"),
        ("n1:7:7 [0] net_ib.cc:9 NCCL WARN NET/IB : Got async event : port error", "runner-fault", "device-link-error"),
        ("RuntimeError: NPU function error: sync, error code is 507054", "runner-fault", "device-memory-error"),
        ("RuntimeError: NPU function error: sync, error code is 507013", "runner-fault", "device-needs-reset"),
        ("RuntimeError: error code is 507013\nEL0004: no memory", "failed", "out-of-device-memory"),
        ("RuntimeError: HCCL function error: HcclAllReduce(x), error code is 9", "hung", "collective-timeout"),
        ("n1:7:7 [0] NCCL INFO probe gave Cuda failure 214\nKeyError: 'lr'", "failed", "exception"),
        ("  [[Forward compatibility was attempted on non supported HW]]\nKeyError: 'lr'", "failed", "exception"),
        ("Worker 1 hung.\n1 failed, 9 passed in 700s", "hung", "test-timeout"),
        ("[W] TensorRT was linked against cuDNN 9.1 but loaded 9.0\nCould not initialize cudnn", "mismatch", None),
        ("[W] TensorRT was linked against cuDNN 9.1 but loaded 9.0\nKeyError: 'lr'", "failed", "exception"),
        # Ordinary causes.
        ("terminate called after throwing an instance of 'c10::Error'\n  what():  no graph", "failed", "exception"),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB", "failed", "out-of-device-memory"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "failed", "out-of-host-memory"),
        ("run.sh: line 4:  2207 Killed                  python fit.py", "failed", "killed"),
        ("curl: (22) The requested URL returned error: 429", "failed", "download-rate-limited"),
        ("fatal: unable to access 'https://example.com/a.git/': Could not resolve host", "failed", "download-failed"),
        ("OSError: [Errno 98] Address already in use", "failed", "port-in-use"),
        ("ERROR: ResolutionImpossible: for help visit the manual", "failed", "dependency-unresolved"),
        ('ops/scan.cu(41): error: identifier "lane" is undefined\nninja: build stopped', "failed", "compile-error"),
        ("fit.py:41: error: Incompatible types in assignment", "failed", "failed"),
        ("KeyError: 'lr'", "failed", "exception"),
        (
            "WARNING: The NVIDIA Driver was not detected.\nentry.sh: line 7: exec: --: invalid option",
            "failed",
            "failed",
        ),
        ("ImportError: ops.so: undefined symbol: ncclCommSplit", "mismatch", "library-mismatch"),
        ("ImportError: ops.so: undefined symbol: hipGraphLaunch", "mismatch", "library-mismatch"),
        ("ImportError: ops.so: undefined symbol: nvmlDeviceGetGpuFabricInfo", "mismatch", "driver-lacks-feature"),
        ("ops.so: undefined symbol: zeInitDrivers\nRuntimeError: No XPU devices", "mismatch", "library-mismatch"),
        ("ImportError: ops.so: undefined symbol: zero_fill", "failed", "module-missing"),
        ("ImportError: ops.so: undefined symbol: url_encode", "failed", "module-missing"),
        ("ImportError: ops.so: undefined symbol: rocksdb_open", "failed", "module-missing"),
        ("amdgpu 0000:0c:00.0: {3}uncorrectable hardware error(ERREVENT) detected!", "runner-fault", None),
        ("amdgpu 0000:0c:00.0: {3}0 uncorrectable hardware errors detected in umc", "failed", "failed"),
        ("amdgpu 0000:0c:00.0: [gfxhub] page fault (src_id:0 ring:8)", "failed", "kernel-fault"),
        ("Unable to initialize backend 'cuda': Mismatched PJRT plugin PJRT API version", "mismatch", None),
        ("UserWarning: Found GPU0 P100 which is of compute capability (CC) 6.0.", "mismatch", "wrong-architecture"),
        ('  File "shm_broadcast.py", line 9, in acquire_read\n    raise TimeoutError', "hung", "worker-timeout"),
        ("Resource exhausted: Out of memory while trying to allocate 9 bytes", "failed", "out-of-device-memory"),
        ('2 errors detected in the compilation of "scan.cu".', "failed", "compile-error"),
        ("huggingface_hub.errors.RevisionNotFoundError: no such revision", "failed", "download-refused"),
    ],
)
def test_who_is_to_blame(text, verdict, rule):
    cause = judge_log([red(text)])
    assert (cause.verdict, cause.rule) == (verdict, rule or cause.rule)


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: CUDA error: unspecified launch failure",
        "RuntimeError: CUDA error: invalid device ordinal",
        "DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error",
        "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        "RuntimeError: UR backend failed: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)",
        '+ export CUDA_VISIBLE_DEVICES=""\nRuntimeError: No CUDA GPUs are available',
        "+ export CUDA_VISIBLE_DEVICES=7\nRuntimeError: No CUDA GPUs are available",
        "ValueError: Free memory on device (3/79 GiB) on startup is less than",
        "RuntimeError: NPU function error: SetDevice, error code is 507033\nEL0003: The argument is invalid.",
        "gpu1:7:7 [2] transport/nvls.cc:244 NCCL WARN Cuda failure 1 'invalid argument'",
        "RuntimeError: Failed to infer device type",
        "Running hook #0:: error running hook: nvidia-container-cli: mount error: file creation failed: file exists",
        "nvidia-container-cli: device error: 7: unknown device",
        "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory",
        "job.sh: line 1: nvidia-smi: command not found",
    ],
)
def test_what_either_the_code_or_the_machine_can_cause_stays_failed_and_says_what_would_settle_it(text):
    cause = judge_log([red(text)])
    assert (cause.verdict, cause.unsettled) == ("failed", True)
    assert "another runner" in cause.fix or "preflight" in cause.fix


@pytest.mark.parametrize(
    ("text", "step"),
    [
        ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8, please", "driver 570.26"),
        ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=99.1, please", "check-firmware"),
        ("The NVIDIA driver on your system is too old (found version 11080).", "wheel built for CUDA 11.8"),
        (
            "UserWarning: CUDA capability sm_120 is not compatible with the current PyTorch installation.\n"
            "RuntimeError: CUDA error: no kernel image is available for execution on the device",
            "cu128",
        ),
        ("RuntimeError: HIP error: no kernel image is available for execution on the device", "PYTORCH_ROCM_ARCH"),
        ("Unexpected bus error. This might be caused by insufficient shared memory (shm).", "--shm-size"),
        ("NVRM: Xid (PCI:0000:1a:00): 109, Ch 8, errorString CTX SWITCH TIMEOUT", "nvidia-smi -r"),
        ("NVRM: Xid (PCI:0000:1a:00): 79, pid=9", "power-cycle"),
        ("ERROR: No matching distribution found for torch==2.99", "torch==2.99"),
    ],
)
def test_the_next_step_is_specific(text, step):
    assert step in judge_log([red(text)]).fix


@pytest.mark.parametrize("kind", ["logs", "explain"])
def test_the_logs_with_known_causes(samples, kind):
    folder = samples.parent / "cases" / kind
    rows = read_table(folder / "INDEX.tsv")
    found = {row["file"]: judge_log([(folder / row["file"]).read_bytes()]).verdict for row in rows}
    assert rows and [row["file"] for row in rows if found[row["file"]] not in row["right"].split("|")] == []
