site_name: qlayers
site_description: Fused kernels for quantum-inspired neural networks, as drop-in torch.nn layers
use_directory_urls: false # so that the built site also opens from disk
exclude_docs: "*.py*"
hooks: [docs/hooks.py]

theme:
  name: readthedocs
  navigation_depth: 3

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docs/hooks.py:Docstrings]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
