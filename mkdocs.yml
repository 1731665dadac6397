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
      - tutorial.md
      - installing.md
  - Choose:
      - precision.md
      - memory.md
      - offloading.md
      - convergence.md
      - optimizers.md
      - muon.md
      - averaging.md
      - performance.md
  - Use:
      - whole-models.md
      - saving.md
      - loss-scaling.md
      - distributed.md
      - hugging-face.md
      - frameworks.md
      - migration.md
      - extending.md
  - The trainer:
      - configuration.md
      - recipes.md
      - tasks.md
      - checkpoints.md
      - sweeps.md
      - report.md
  - Reference:
      - api.md
      - architecture.md
      - contributing.md
      - testing.md
