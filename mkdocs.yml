site_name: zsr-dask
# So that the built site also opens from a disk.
use_directory_urls: false
exclude_docs: /site/*.py
hooks: [docs/site/pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples]

theme:
  name: readthedocs
  highlightjs: false  # It would come from the network. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [site/style.css, site/code.css]

nav:
  - Overview: index.md
  - tutorial.md
  - assessment.md
  - How to:
      - ingest.md
      - weather.md
      - store.md
      - tables.md
      - layers.md
      - maps.md
      - campaigns.md
      - network.md
      - trust.md
      - compliance.md
      - exposure.md
      - exceedance.md
      - report.md
      - modelling.md
      - accuracy.md
      - deployment.md
  - Background:
      - method.md
      - performance.md
  - Research:
      - comparison.md
      - embeddings.md
      - inference.md
  - Reference:
      - reference.md
      - api/zsr_dask.md
      - api/zsr_dask.embeddings.md
      - api/command.md
      - CHANGELOG.md
  - Development:
      - architecture.md
      - CONTRIBUTING.md

validation:
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: "#" }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            extensions: [docs/site/docstrings.py]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
