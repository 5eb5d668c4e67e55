name: ci-matrix
description: >-
  Checks that this machine fits the job's accelerator software, and stops later steps that hang, with their stacks.

inputs:
  image:
    description: The job's image. By default, the software that is installed where the step runs is checked.
  software:
    description: The release inside the image, such as `cuda 12.4`, where its name does not tell.
  devices:
    description: How many devices the job needs.
  model:
    description: The device model that the job needs, such as `H100`.
  preflight:
    description: "`enforce` stops the job on a mismatch or a fault, `warn` only reports, `off` checks nothing."
    default: enforce
  guard-steps:
    description: >-
      `all` guards every later `run:` step, in composite actions too. `named` guards only those with
      `shell: ci-matrix guard -- bash -e {0}`.
    default: all
  on-hang:
    description: "`stop`, the default, ends a step that hangs. `warn` reports it and lets it go on."
  stall-timeout:
    description: How long a guarded step may be blocked with no progress (15m), or `off`.
  busy-timeout:
    description: How long a guarded step may spin, poll or repeat itself with no progress (4 x stall-timeout), or `off`.
  exit-timeout:
    description: How long a guarded step may go on after its test summary (2m), or `off`.
  timeout:
    description: How long a guarded step may take in all, or `off`.
  progress:
    description: A regular expression. Only output that matches it counts as progress.
  resume-tests:
    description: "`true` makes a hang, a crash or a poisoned device fail one pytest test, and runs the rest."
  job-timeout-minutes:
    description: The job's own `timeout-minutes`, so that the guard takes evidence shortly before GitHub ends the job.
  target:
    description: A name for what this job tests, kept in the run record.
  profile:
    description: "`true` collects traces and compile logs from guarded steps."
  settings:
    description: A DeepSpeed or torchtitan configuration, whose settings are kept in the run record.
  upload-output:
    description: >-
      `true` adds the job's output, log files and command lines to the evidence and the profile. They are redacted as
      far as can be, and may still hold secrets.
  finish:
    description: >-
      `true`, in a last step with `if: always() && env.CI_MATRIX_HOME`, uploads the final run record with the
      guard's evidence and the profile, and does nothing else.
    default: "false"
  job-status:
    description: Leave it out. It tells `finish` how the job has gone.
    default: ${{ job.status }}
  plan:
    description: Written by `ci-matrix render`. Leave it out of a hand-written workflow.

outputs:
  verdict:
    description: ok, warn, unknown, drift, mismatch or runner-fault.
    value: ${{ steps.preflight.outputs.verdict }}

runs:
  using: composite
  steps:
    - name: Preflight
      id: preflight
      if: inputs.finish != 'true'
      shell: sh
      env:
        CI_MATRIX_GUARD: "off"
        CI_MATRIX_INPUT_IMAGE: ${{ inputs.image }}
        CI_MATRIX_INPUT_SOFTWARE: ${{ inputs.software }}
        CI_MATRIX_INPUT_DEVICES: ${{ inputs.devices }}
        CI_MATRIX_INPUT_MODEL: ${{ inputs.model }}
        CI_MATRIX_INPUT_PREFLIGHT: ${{ inputs.preflight }}
        CI_MATRIX_INPUT_GUARD_STEPS: ${{ inputs.guard-steps }}
        CI_MATRIX_INPUT_ON_HANG: ${{ inputs.on-hang }}
        CI_MATRIX_INPUT_STALL_TIMEOUT: ${{ inputs.stall-timeout }}
        CI_MATRIX_INPUT_BUSY_TIMEOUT: ${{ inputs.busy-timeout }}
        CI_MATRIX_INPUT_EXIT_TIMEOUT: ${{ inputs.exit-timeout }}
        CI_MATRIX_INPUT_TIMEOUT: ${{ inputs.timeout }}
        CI_MATRIX_INPUT_PROGRESS: ${{ inputs.progress }}
        CI_MATRIX_INPUT_RESUME_TESTS: ${{ inputs.resume-tests }}
        CI_MATRIX_INPUT_JOB_TIMEOUT_MINUTES: ${{ inputs.job-timeout-minutes }}
        CI_MATRIX_INPUT_TARGET: ${{ inputs.target }}
        CI_MATRIX_INPUT_PROFILE: ${{ inputs.profile }}
        CI_MATRIX_INPUT_SETTINGS: ${{ inputs.settings }}
        CI_MATRIX_INPUT_UPLOAD_OUTPUT: ${{ inputs.upload-output }}
        CI_MATRIX_INPUT_FINISH: ${{ inputs.finish }}
        CI_MATRIX_INPUT_PLAN: ${{ inputs.plan }}
        CI_MATRIX_MATRIX: ${{ toJSON(matrix) }}
        CI_MATRIX_CHECK_RUN_ID: ${{ job.check_run_id }}
        CI_MATRIX_CONTAINER_ID: ${{ job.container.id }}
      run: sh "$GITHUB_ACTION_PATH/ci_matrix/agent/setup.sh"

    # A composite action cannot have a `post` step, so a hand-written workflow uses the action again.
    - name: Finish the run record
      id: finish
      if: always() && inputs.finish == 'true' && env.CI_MATRIX_HOME
      shell: sh
      env:
        CI_MATRIX_GUARD: "off"
        CI_MATRIX_JOB_STATUS: ${{ inputs.job-status }}
      run: if [ -e "$CI_MATRIX_HOME/bin" ]; then "$CI_MATRIX_HOME/bin/ci-matrix" finish; fi

    # The watchdog can read preflight's record while the job is still running.
    - name: Upload the run record
      if: always() && (steps.preflight.outputs.artifact || steps.finish.outputs.artifact)
      continue-on-error: true # a full artifact quota must not stop the tests
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.preflight.outputs.artifact || steps.finish.outputs.artifact }}
        path: ${{ steps.preflight.outputs.path || steps.finish.outputs.path }}

    - name: Upload the profile
      if: always() && steps.finish.outputs.profile-artifact
      continue-on-error: true
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ steps.finish.outputs.profile-artifact }}
        path: ${{ steps.finish.outputs.profile-path }}
