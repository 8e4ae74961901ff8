site_name: uavkernels
site_dir: build/site
use_directory_urls: false # So that the pages also open from the disk.
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/tree] # The sources as they are installed, with models/ and search/ inside.
          options:
            docstring_style: google
            show_root_heading: true
            show_source: false
            members_order: source
            inherited_members: true
            filters: ["!^_"]
nav:
  - index.md
  - Getting started: [install.md, first-project.md, models.md, glossary.md]
  - Detectors:
      - data.md
      - images.md
      - training.md
      - tiling.md
      - more-data.md
      - finetuning.md
      - experiments.md
      - search.md
      - options.md
      - scores.md
      - prediction.md
      - tracking.md
      - surveys.md
      - rasters.md
      - plan.md
      - export.md
      - starter.md
      - aerial-thermal.md
      - hsf-detr.md
      - autouavformer.md
      - papers.md
  - Kernels: [ops.md, compat.md, patch.md, gpu.md, building.md, benchmarks.md]
  - API reference:
      - uavkernels: api/package.md
      - uavkernels.ops: api/ops.md
      - uavkernels.nn: api/nn.md
      - uavkernels.compat: api/compat.md
      - uavkernels.models: api/models.md
      - uavkernels.runtime: api/runtime.md
      - uavkernels.search: api/search.md
      - uavkernels.experiments: api/experiments.md
  - development.md
