commands:
  audit: [--format, --inspect, --strict, --verbose, -C]
  init: [--verbose, -C]
  import: [--verbose, -C]
  check-firmware: [--all, --driver, --firmware, --format, --from, --github, --image, --inspect, --probe, --repo,
    --software, --strict, --update, --verbose, -C]
  matrix: [--format, --strict, --verbose, -C]
  render: [--check, --force, --format, --pull-pins, --strict, --verbose, -C]
  preflight: [--devices, --format, --image, --model, --software, --strict, --verbose, -C]
  guard: [--busy-timeout, --evidence, --exit-timeout, --on-hang, --profile, --progress, --stall-timeout, --timeout,
    --verbose, -C]
  hook: [--verbose, -C]
  watchdog: [--cancel, --dry-run, --format, --repo, --verbose, -C]
  quarantine: [--release, --repo, --verbose, -C]
  explain: [--format, --log, --repo, --strict, --verbose, -C]
  report: [--from, --out, --records, --repo, --verbose, -C]
  traces: [--path-prefix, --perfetto, --serve, --url-prefix, --verbose, -C]
  export: [--join, --out, --project, --to, --verbose, -C]
action inputs:
  action.yml: [image, software, devices, model, preflight, guard-steps, on-hang, stall-timeout, busy-timeout, exit-timeout,
    timeout, progress, job-timeout-minutes, target, profile, settings, finish, job-status, plan]
  watchdog/action.yml: [cancel, dry-run]
JSON keys:
  audit rendered: [accelerator_jobs, compared, findings, guarded, verdict]
  check-firmware --all: [findings, runners, verdict]
  matrix: [findings, include, verdict]
  render --check: [changed, findings, verdict]
  explain ../records: [findings, jobs, verdict]
rules: [actionlint-labels, artifact-name, ascend-driver, bad-input, build-without-device, busy-timeout, cancelled,
  cannot-tell, collective-misuse, collective-timeout, collective-watchdog-stuck, command-failed, communication-error,
  compile-error, computed-runs-on, container-left-running, container-runtime-fault, container-setup-failed, container-user,
  crash, cuda-architecture, cuda-driver, cuda-error-803, cuda-error-804, cuda-init, dependency-unresolved, device-access-lost,
  device-busy, device-call-failed, device-error, device-exception, device-link-error, device-lost, device-memory-error,
  device-memory-held, device-missing, device-needs-reset, device-no-progress, device-not-found, device-or-code,
  device-reset, device-start-failed, device-timeout, device-unlicensed, device-unused, device-warning, devices,
  devices-disagree, disk-full, download-failed, download-rate-limited, download-refused, drift, driver-lacks-feature,
  driver-library-mismatch, driver-not-answering, driver-not-asked, driver-too-old, exception, exit-timeout, export-ignore,
  fabric-manager, fabric-manager-mismatch, fabric-not-ready, failed, faulthandler-timeout, gaudi-release, guard-cancelled,
  guard-error, inspect, internal-error, invalid-timeout, issues-off, job-timeout, kernel-fault, killed, kubernetes-mode,
  library-mismatch, maintenance, memory-held, missing-permission, model, module-missing, no-accelerator, no-checkout,
  no-device, no-ending, no-hang-protection, no-image, no-rules, no-runs, no-separating-label, no-timeout, no-versions,
  not-reached, nvidia-require, other-vendor, out-of-device-memory, out-of-host-memory, overdue, passed, peer-lost,
  permissions, port-in-use, preflight-off, queue-expired, queue-waiting, rate-limit, refused, rendezvous-timeout,
  requires, reusable-workflow, rocm-architecture, rocm-driver, routed, run-record, runner-lost, runner-stopped,
  running, schedule-disabled, schedule-missed, schedules-ending, shared-memory-full, silent-until-cancelled, skipped,
  software-differs, stale-output, stall-timeout, step-env, step-path, step-timeout, superseded, team-rule, test-timeout,
  tests-failed, timeout, too-few-devices, too-many-issues, too-many-logs, unguarded-job, unguarded-step, unkillable-process,
  unknown-release, unknown-software, unpinned-torch, unreachable, unreadable, unreadable-output, unreadable-record,
  unresolved, untracked-runner, unwatched-container, update, upgrade-breaks, upgrade-neutral, upgrade-other-vendor,
  upgrade-unblocks, versions, worker-timeout, wrong-architecture, xpu-driver]
