site_name: fastglm
theme: readthedocs
exclude_docs: "*.py"
nav:
  - Start: index.md
  - Guide:
      - glm.md
      - data.md
      - formulas.md
      - penalties.md
      - cross-validation.md
      - many-levels.md
      - many-models.md
      - inference.md
      - explaining.md
      - plots.md
      - sgd.md
      - filters.md
      - crf.md
      - big-data.md
      - saving.md
      - export.md
  - Reference:
      - mathematics.md
      - api.md
      - migrating.md
      - limits.md
      - performance.md
  - Development:
      - contributing.md
      - benchmarks.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            force_inspection: true  # docstrings and signatures are partly built at import
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            inherited_members: true
            filters: ["!^_"]
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
