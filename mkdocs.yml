# scripts/site gathers the pages, and builds this.
site_name: tilesim
docs_dir: target/site-pages
site_dir: target/site
use_directory_urls: false
strict: true
theme: {name: readthedocs, highlightjs: false}
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /frontend/**
  /tests/**
nav:
  - Overview: README.md
  - Start:
      - docs/start/install.md
      - docs/start/pallas.md
      - docs/start/pytorch.md
      - docs/start/cuda.md
  - Guides:
      - docs/guides/debugging.md
      - docs/guides/determinism.md
      - docs/guides/ci.md
      - docs/guides/fuzzing.md
      - docs/guides/devices.md
      - docs/guides/conformance.md
  - Findings:
      - docs/findings/README.md
      - docs/findings/race.md
      - docs/findings/missing-fence.md
      - docs/findings/deadlock.md
      - docs/findings/barrier-misuse.md
      - docs/findings/uninitialized.md
      - docs/findings/out-of-bounds.md
      - docs/findings/resource-limit.md
      - docs/findings/pipeline-misuse.md
      - docs/findings/illegal-instruction.md
      - docs/findings/assertion.md
      - docs/findings/nondeterministic.md
      - docs/findings/unproved.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/options.md
      - docs/reference/command.md
      - docs/reference/inspection.md
      - docs/reference/rust.md
      - docs/reference/jax.md
      - docs/reference/pytorch.md
      - docs/reference/triton.md
      - docs/reference/cuda.md
      - docs/reference/ptx.md
      - docs/reference/targets.md
      - docs/reference/gpu.md
      - docs/reference/tma.md
      - docs/reference/tensor-cores.md
      - docs/reference/tpu.md
      - docs/reference/sparsecore.md
      - docs/reference/tpu-compiler.md
      - docs/reference/ordering.md
      - docs/reference/waivers.md
      - docs/reference/configs.md
      - docs/reference/checks.md
      - docs/reference/formats.md
      - docs/reference/golden-data.md
      - docs/reference/limits.md
      - docs/reference/glossary.md
  - Evidence:
      - docs/evidence/numbers.md
      - docs/evidence/suites.md
      - docs/evidence/testing.md
      - docs/evidence/speed.md
      - docs/evidence/faults.md
  - Internals:
      - docs/internals/architecture.md
      - CONTRIBUTING.md
  - CHANGELOG.md
