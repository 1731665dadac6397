site_name: halfstep
site_dir: build/site
theme: readthedocs
strict: true
# Some pages link to files of the repository, which the site does not hold. tests/test_manual.py checks every link.
exclude_docs: '*.py'
validation:
  links: {not_found: info, unrecognized_links: info}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true
            extensions: [docs/include_comm.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_if_no_docstring: true
            show_source: false
nav:
  - Start:
      - index.md
      - installing.md
      - tutorial.md
      - troubleshooting.md
  - Choose:
      - memory.md
      - offloading.md
      - precision.md
      - convergence.md
      - optimizers.md
      - muon.md
      - averaging.md
      - performance.md
  - Use:
      - saving.md
      - hugging-face.md
      - frameworks.md
      - distributed.md
      - loss-scaling.md
      - master-weights.md
      - tpu.md
      - migration.md
      - extending.md
  - The trainer:
      - configuration.md
      - recipes.md
      - tasks.md
      - checkpoints.md
      - sweeps.md
      - keys.md
  - api.md
  - For contributors:
      - contributing/index.md
      - contributing/architecture.md
      - contributing/testing.md
