- id: ci-matrix-audit
  name: ci-matrix audit
  description: Checks hand-written workflows for images that do not fit their runners.
  entry: ci-matrix audit
  language: python
  files: ^(\.github/workflows/|runners/|ci-matrix\.(ya?ml|observed\.json)$)|Dockerfile
  pass_filenames: false # a runner file's change can break any workflow

- id: ci-matrix-render
  name: ci-matrix render --check
  description: Checks that the rendered workflows are up to date, and that every job has a runner that fits.
  entry: ci-matrix render --check
  language: python
  files: ^(\.github/(workflows|actions/ci-matrix)/|workflows/|runners/|ci-matrix\.(ya?ml|observed\.json)$)|Dockerfile
  pass_filenames: false
