commands:
  audit: [--format, --inspect, --strict, -C]
  init: [-C]
  import: [-C]
  check-firmware: [--all, --format, --from, --github, --image, --inspect, --probe, --repo, --software, --strict, --update,
    -C]
  matrix: [--format, --strict, -C]
  render: [--check, --force, --format, --pull-pins, --strict, -C]
  preflight: [--devices, --format, --image, --model, --software, --strict, -C]
  guard: [--busy-timeout, --evidence, --exit-timeout, --profile, --progress, --stall-timeout, --timeout, -C]
  watchdog: [--cancel, --dry-run, --format, --repo, -C]
  explain: [--format, --log, --repo, --strict, -C]
  report: [--from, --out, --records, --repo, -C]
  traces: [--path-prefix, --perfetto, --serve, --url-prefix, -C]
  export: [--join, --out, --project, --to, -C]
action inputs:
  action.yml: [image, software, devices, model, preflight, stall-timeout, busy-timeout, exit-timeout, timeout, progress,
    job-timeout-minutes, target, profile, settings, finish, job-status, plan]
  watchdog/action.yml: [cancel, dry-run]
JSON keys:
  audit rendered: [accelerator_jobs, findings, verdict]
  check-firmware --all: [findings, runners, verdict]
  matrix: [findings, include, verdict]
  render --check: [changed, findings, verdict]
  explain ../records: [findings, jobs, verdict]
rules: [actionlint-labels, artifact-name, bad-input, busy-timeout, cancelled, cannot-tell, collective-timeout, collective-watchdog-stuck,
  computed-runs-on, cuda-architecture, cuda-driver, cuda-error-803, cuda-error-804, device-access-lost, device-error,
  device-exception, device-lost, device-memory-error, device-memory-held, device-missing, device-no-progress, device-warning,
  devices, devices-disagree, disk-full, drift, driver-library-mismatch, driver-not-answering, driver-too-old, exit-timeout,
  fabric-manager, fabric-manager-mismatch, failed, faulthandler-timeout, gaudi-release, inspect, internal-error,
  invalid-timeout, issues-off, job-timeout, maintenance, memory-held, missing-permission, model, no-accelerator,
  no-checkout, no-device, no-ending, no-hang-protection, no-image, no-separating-label, no-timeout, no-versions,
  not-reached, nvidia-require, other-vendor, overdue, passed, permissions, preflight-off, queue-expired, queue-waiting,
  rate-limit, refused, requires, reusable-workflow, rocm-driver, routed, run-record, runner-lost, runner-stopped,
  running, schedule-disabled, schedule-missed, silent-until-cancelled, skipped, software-differs, stale-output,
  stall-timeout, step-timeout, superseded, team-rule, test-timeout, timeout, too-many-issues, too-many-logs, unguarded-job,
  unguarded-step, unkillable-process, unknown-release, unknown-software, unreachable, unreadable, unreadable-output,
  unreadable-record, unresolved, untracked-runner, update, versions, xpu-driver]
