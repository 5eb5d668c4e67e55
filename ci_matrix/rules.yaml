# What each rule means, and its fix. A vendor's own rules are under `rule_ids` in its rules file, and those that a log
# shows stand beside their messages. After a change, run scripts/write-rules.
Software and runners:
  other-vendor:
    means: the job's software is for another vendor's devices than the runner's
    fix: send the job to a runner of that vendor
  unknown-software:
    means: the job was not seen to use an accelerator's image or wheel, so nothing was compared
    fix: state it with `software:`
  unknown-release:
    means: the software's vendor is known, but its release is not
    fix: state it with `software:`, name a build that has the release in its version, or use `--inspect`
  unjudged-package:
    means: the job installs a package that is made for an accelerator, and ci-matrix does not know which release it needs
    fix: none is needed; the job's other software is still checked
  observed:
    means: the files do not tell the job's runner or software, so what `sync` saw of an earlier run was used
    fix: none is needed; `ci-matrix sync` brings it up to date
  unpinned-torch:
    means: the job installs whatever `torch` is newest, whose CUDA can change on any night
    fix: pin `torch`, or install it from the index of one CUDA release
  inspect:
    means: what an image's registry says that the image holds, or why it could not be asked
    fix: if it differs from the image's name, state it with `software:`
  team-rule:
    means: one of the team's own `compatibility:` lines decided the verdict
    fix: change the version or the image, or correct that line
  no-rules:
    means: "the runner is of `kind: other`, so no software is compared with it"
    fix: say what you have seen under `compatibility:`, or pin a driver with `requires:`
  requires:
    means: the runner's driver or firmware is not what the job's `requires:` asks for
    fix: install that version, or change `requires:`
  devices:
    means: the job needs more devices than it would see
    fix: use a larger runner, hide fewer devices, or lower `devices`
  model:
    means: the runner's devices are not of the job's `model`
    fix: send the job to such a runner, or change `model`
  drift:
    means: the machine's driver, firmware or devices are not those in its runner file
    fix: if that is meant, record it with `check-firmware --update`
  maintenance:
    means: the runner's file says that it is under maintenance
    fix: take the runner out of service, or remove `maintenance` from its file
  untracked-runner:
    means: no runner file matches the job's labels or this machine, so versions or drift are not checked
    fix: describe the runner in `runners/NAME.yaml`
Sync:
  silent-log:
    means: a job's logs do not tell its host or its software
    fix: add the step that the finding names, or give its runner a file whose `kind` is `cpu`
  no-recent-run:
    means: an accelerator job has not run on one of your runners lately, so nothing was learned of it
    fix: run it once on the default branch, and sync again
  unmatched-job:
    means: a job on GitHub has a name that no job in the workflow's file has, or that several may have
    fix: give the job a `name:` of its own
  pool-differs:
    means: the short-lived runners of one pool have different models, drivers or firmware
    fix: bring them to one version, or give each kind a label of its own
  not-recorded:
    means: what a log or GitHub says of a runner is contradictory or malformed, and was not written down
    fix: look at what the job printed, and edit the runner's file by hand
  stale-observations:
    means: a runner file or ci-matrix.observed.json is not what recent runs show
    fix: run `ci-matrix sync`, and commit the result
Preflight and devices:
  no-accelerator:
    means: no vendor's tool was found, so the machine was not checked
    fix: give the job's container the devices and the vendor's tool
  driver-not-answering:
    means: the vendor's tool or the driver's library hung, or could not reach the driver
    fix: read the host's dmesg, and reload the driver or reboot
  tool-not-starting:
    means: the vendor's tool lacks a library of the driver; only a warning where the driver itself answers
    fix: install the driver's libraries, and keep them on the library path
  sliced-devices:
    means: MIG has split the GPUs, so a program gets a slice and not a whole one
    fix: if the job needs a whole GPU, send it to another runner
  driver-not-asked:
    means: the driver's library could not be loaded, so only the vendor's tool was asked
    fix: if the job uses the device, check its library path
  unreadable-output:
    means: the vendor's tool printed something that ci-matrix cannot read
    fix: run the tool by hand, and report its output to ci-matrix
  device-missing:
    means: the machine has fewer devices than its runner file lists, or than it had at preflight
    fix: read the host's dmesg, and reboot it
  device-error:
    means: the vendor's tool reports that a device is broken
    fix: take the runner out of service, and make the repair that the finding names
  device-warning:
    means: the vendor's tool reports a fault with which a device usually still computes
    fix: tell the host's owner
  devices-disagree:
    means: a machine's devices differ in model, driver or firmware
    fix: bring them to one version
  memory-held:
    means: device memory is in use before the job starts, or is still held after a hang was stopped
    fix: end the process or container that holds it
  software-differs:
    means: the installed software is not the release that the job states
    fix: correct `software:`, so that the checks before the run see the same
  preflight-off:
    means: "the job has `preflight: off`, so the machine was not checked"
    fix: set it to `warn` or `enforce`
  internal-error:
    means: preflight itself failed, and the job went on unchecked
    fix: report it to ci-matrix, with the step's log
The guard:
  stall-timeout:
    means: the command made no progress, and its processes were blocked or in a known wait
    fix: look at where it waits; if it is healthy to be idle that long, raise the limit
  busy-timeout:
    means: the command made no progress, and only spun, polled or repeated itself
    fix: look at where it runs; if it is healthy to poll or spin that long, raise the limit
  exit-timeout:
    means: the tests printed their summary, and the command did not end
    fix: end the thread or child that keeps it alive, or raise the limit
  timeout:
    means: the command reached its overall limit
    fix: if it was making progress or working, raise `timeout`
  guard-cancelled:
    means: the command was cancelled from outside, and the guard saved what evidence it could
    fix: if `timeout-minutes` did it, raise that, or lower the guard's limits if the command hung
  long-silence:
    means: the command made no progress for a whole `busy-timeout`, and was left to work or to wait for something outside
    fix: none, unless its stacks show a hang; `timeout` bounds it
  near-timeout:
    means: GitHub's `timeout-minutes` was about to end the step, so the guard took evidence
    fix: raise `timeout-minutes` if the step needs longer
  test-crashed:
    means: under `resume-tests`, a test's process died, so that test failed and a fresh process ran the rest
    fix: read the test's failure; after SIGKILL, look for a lack of memory
  poisoned-device:
    means: under `resume-tests`, a test's error left the device unusable in its process, so a fresh one ran the rest
    fix: run the test alone with launches made synchronous, since the faulty kernel may be an earlier test's
  given-up:
    means: after a lost test no more were run, since the runner had a fault, three in a row had hung, or time was short
    fix: mend that, and run the job again
  not-resumed:
    means: a pytest ran under `resume-tests` that could not have gone on after a hang or a crash
    fix: add to PYTHONPATH and do not replace it; see [Resuming tests](resume.md#where-it-cannot-resume)
  unkillable-process:
    means: a process outlived SIGKILL, as one does that is stuck in a driver
    fix: reboot the host
  container-left-running:
    means: the step's work in a container would not end
    fix: remove the container; if its process is stuck in a driver, reboot the host
  unwatched-container:
    means: the step started a container in a way that the guard cannot follow, so it may still be running
    fix: use `docker run` or `docker exec` with no sudo or full path, or remove it in a last step
  unguarded-step:
    means: a step ran, or would run, without the guard
    fix: the finding names the cause; `CI_MATRIX_GUARD=off` accepts it
  guard-error:
    means: a part of the guard itself failed, and the command was left alone
    fix: report it to ci-matrix, with the evidence
audit:
  no-hang-protection:
    means: nothing in an accelerator job notices a hang before a time limit does
    fix: add the action as the job's first step
  no-timeout:
    means: the job has no `timeout-minutes`, so a hang can hold its runner for 6 hours
    fix: set it to about twice the job's usual time
  invalid-timeout:
    means: GitHub does not accept this `timeout-minutes`
    fix: write a plain number of minutes
  unresolved:
    means: a runner, an image or a file is known only at run time, so it was not checked
    fix: give it a default or a literal value, or let preflight check it
render:
  stale-output:
    means: a rendered file is missing, or is not what render writes
    fix: run `ci-matrix render`, and commit the result
  routed:
    means: the job is kept off the runners that cannot run it
  no-separating-label:
    means: some of the job's runners cannot run it, and no label tells them from the rest
    fix: give the fitting runners a label of their own, or upgrade the others
  computed-runs-on:
    means: the job's `runs-on` is computed at run time, so only preflight checks it
    fix: list the possible labels under `candidates:`
  unguarded-job:
    means: the job runs on Windows, where there is neither preflight nor the guard
    fix: limit its steps with `timeout-minutes`
  artifact-name:
    means: several targets upload an artifact under one name, and GitHub takes only the first
    fix: put `${{ env.CI_MATRIX_TARGET }}` in its name
  step-env:
    means: a step's `env` is one expression, so render cannot add the step's limits to it
    fix: write the `env` as a map
  step-path:
    means: in a job container, the `PATH` that this step sets may not lead to the guard
    fix: put `/usr/sbin` before `/usr/bin` in it
  permissions:
    means: in a private repository, the job may not fetch the copy of the action
    fix: "add `contents: read`, or set `action: OWNER/REPO@COMMIT`"
  reusable-workflow:
    means: a caller in another repository would not find the copy of the action
    fix: "set `action: OWNER/REPO@COMMIT`"
  container-user:
    means: the container's user may be unable to fetch the copy of the action, and the job then runs unguarded
    fix: run the container as the runner's own user, or as root
  export-ignore:
    means: "`.gitattributes` leaves the copy of the action out of the archive that a job with no git fetches"
    fix: remove that line, or put git in the image
  kubernetes-mode:
    means: in Kubernetes mode, a runner ignores container options, and finds a local action only on a shared volume
    fix: "ask for the devices in the pod template, and set `action: OWNER/REPO@COMMIT`"
  actionlint-labels:
    means: actionlint does not know the runners' labels
    fix: declare them in `.github/actionlint.yaml`
check-firmware:
  versions:
    means: the versions that the runner was judged by, and where they came from
  no-versions:
    means: no driver or firmware version is known for the runner
    fix: read them with `--probe` or `--from`, and `--update`
  no-image:
    means: no target matches the runner's labels, so no image was checked
    fix: name one with `--image` or `--software`
  unreachable:
    means: the runner could not be probed
    fix: check its `ssh` address, or use `--from` or `--from-github`
  update:
    means: what `--update` wrote to the runner's file, or why it wrote nothing
  upgrade-unblocks:
    means: the planned version would let the runner take an image
  upgrade-breaks:
    means: the planned version would, or may, break an image that runs today
    fix: choose another version, or move that image first
  upgrade-neutral:
    means: the planned version is not known to unblock or break anything
  upgrade-other-vendor:
    means: these runners were left out, since the planned version is taken to be another vendor's
    fix: if it is meant for them, name them
Jobs and schedules:
  passed:
    means: the job passed
  running:
    means: the job has not ended, and nothing is known to be wrong
  skipped:
    means: the job was skipped
  failed:
    means: the job failed, and nothing names a cause
    fix: read its log
  tests-failed:
    means: tests failed; the finding lists their ids
    fix: run those tests
  exception:
    means: a program ended with an exception
    fix: read the traceback
  no-test-ran:
    means: the job ended well, but all of its tests were skipped
    fix: see why they were skipped; tests often skip when they find no device
  device-unused:
    means: the job passed, but its log shows that the device never started
    fix: make the job fail without its device, as the action's preflight does
  run-record:
    means: the job's own run record gives the verdict, and no finding in it says more
    fix: read the job's log
  no-ending:
    means: the run record does not say how the job ended
    fix: "end the job with the action's `finish: true`, or read its log"
  overdue:
    means: the job may be hung, by the clock alone; it has run far beyond its usual time
    fix: guard its steps to learn where it waits
  silent-until-cancelled:
    means: the job's log was silent for a long time before it was cancelled
    fix: guard its steps to learn where it waits
  queue-waiting:
    means: the job has waited for a long time, and no runner with its labels was seen at work
    fix: see whether such a runner is online, or correct `runs-on`; with `CI_MATRIX_RUNNER_TOKEN` the watchdog can tell
  schedule-missed:
    means: a workflow's schedule was due, and no run started
    fix: run it by hand; if it stays silent, commit a change to its cron
  schedule-disabled:
    means: GitHub has disabled a scheduled workflow
    fix: enable it in the repository's Actions tab
  schedules-ending:
    means: nothing was pushed to a public repository for nearly 60 days, after which GitHub disables its schedules
    fix: push a commit
What could not be done:
  bad-input:
    means: a flag or a file is wrong, and nothing was written
    fix: the finding names the file, the line and the correction
  cannot-tell:
    means: there was nothing to check, or a machine or GitHub could not be reached
    fix: the finding names what is missing
  rate-limit:
    means: the token's requests for this hour ran out
    fix: wait, or use a token with a larger quota
  not-reached:
    means: some runs or logs were not read, since GitHub did not answer or a limit was reached
    fix: run it again, or use `ci-matrix explain JOB` for one job
  too-many-logs:
    means: only samples of a large run's logs were read
    fix: use `ci-matrix explain JOB` for one job
  tests-wait:
    means: a sweep had no requests to spare for a workflow's tests, or had opened all the issues that it may
    fix: none; the next sweep goes on
  too-many-issues:
    means: a sweep found more causes than it may open issues, so the rest share one
    fix: read that issue
  missing-permission:
    means: a token is missing, or lacks a permission; the rest was done
    fix: grant what the finding names
  refused:
    means: GitHub refused a request
    fix: the finding gives GitHub's reason
  issues-off:
    means: the repository's issues are turned off
    fix: turn them on
  no-checkout:
    means: there are too many workflow files to fetch through the API
    fix: run the watchdog in a checkout of the repository
  no-runs:
    means: a workflow in `watchdog.include` has no run on the default branch
    fix: start it there, or take it out of `watchdog.include`
  unreadable:
    means: a workflow file, or a reply of GitHub's, cannot be read
    fix: "check the file, and that the token has `contents: read`"
  unreadable-record:
    means: a run record is damaged, too large, or of a later release
    fix: download it again, or upgrade ci-matrix
