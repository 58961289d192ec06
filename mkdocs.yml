# The manual as a site. `zensical serve` shows it, and `zensical build --strict` writes it to site/.
site_name: nnunet-unc
site_description: Uncertainty and calibration for nnU-Net
copyright: For research use; not a medical device.

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - How to: how-to.md
      - Use it from Python: python.md
      - Glossary: glossary.md
      - Limits: limits.md
  - Methods:
      - The ensemble: ensemble.md
      - Trainers: training.md
      - Report: report.md
      - Calibrate: calibration.md
      - The error model: error-model.md
      - Triage: triage.md
      - Review: review.md
      - Export: export.md
      - Audit: audit.md
      - Explain: explain.md
  - Reference:
      - Commands: commands.md
      - Input files: inputs.md
      - Output files: files.md
      - API reference: api.md
      - Architecture: architecture.md
  - Evidence:
      - Performance: performance.md
      - The studies: studies/index.md
      - Fewer passes: studies/passes.md
      - Checkpoint sampling: studies/checkpoint-sampling.md
      - Lesion uncertainty: studies/lesion-uncertainty.md
      - Calibration: studies/calibration.md
      - The error model: studies/error-model.md
      - Triage: studies/triage.md
      - Conformal bounds: studies/bounds.md
      - Order of the review: studies/review_ranking.md
      - Wrong labels: studies/audit.md
      - Intervals: studies/intervals.md

theme:
  font: false  # the default fonts are loaded from Google
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and import nothing
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 90
            members_order: source
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
