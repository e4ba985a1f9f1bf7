site_name: repjax
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  links:
    anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - Guide:
      - guide/first_sweep.md
      - guide/first_policy.md
      - guide/fast_policies.md
      - guide/wrappers.md
      - guide/priors_and_beliefs.md
      - guide/environments.md
      - guide/metrics.md
      - guide/papers.md
      - guide/clusters.md
      - guide/planning.md
  - Reference:
      - reference/glossary.md
      - reference/sweeps.md
      - reference/results.md
      - reference/statistics.md
      - api.md
      - reference/protocols.md
      - reference/docstrings.md
      - architecture.md
      - reference/algorithms.md
      - reference/contexts.md
      - reference/baselines.md
      - reference/priors.md
      - reference/autorepl.md
      - reference/parallel.md
      - reference/drift.md
      - reference/data.md
      - reference/card_sorting.md
  - Findings:
      - findings/claims.md
      - findings/contexts.md
      - findings/priors.md
      - findings/autorepl.md
      - findings/parallel.md
      - findings/identification.md
      - findings/drift.md
      - findings/data.md
      - findings/sorting_and_planning.md
      - findings/accuracy.md
      - findings/performance.md
