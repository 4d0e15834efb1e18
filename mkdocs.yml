site_name: tasc
site_description: Schedules, jobs and stored actors for Python, with no broker
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"
not_in_nav: /examples/

theme:
  name: readthedocs
  highlightjs: false # It would be fetched from elsewhere.

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_overloads: false
            docstring_section_style: list
            filters: ["!^_"]

nav:
  - Start:
      - index.md
      - tutorial.md
      - switching.md
  - Recipes:
      - recipes/customer-schedules.md
      - recipes/webhooks.md
      - recipes/debounce.md
      - recipes/export.md
      - recipes/fan-out.md
      - recipes/approval.md
      - recipes/saga.md
      - recipes/exactly-once.md
      - recipes/sentry.md
      - recipes/containers.md
  - Jobs:
      - decorators.md
      - jobs.md
      - groups.md
      - durable.md
  - Tasks:
      - tasks.md
      - schedules.md
      - messages.md
      - subscribers.md
  - Your application:
      - frameworks.md
      - execution.md
      - values.md
      - testing.md
  - Operating:
      - nodes.md
      - deploying.md
      - configuration.md
      - dashboard.md
      - repl.md
      - CHANGELOG.md
  - The supervisors package:
      - supervision.md
      - actors.md
  - Reference:
      - reference/runtime.md
      - reference/jobs.md
      - reference/tasks.md
      - reference/errors.md
      - reference/extras.md
      - reference/supervisors.md
  - About:
      - performance.md
      - architecture.md
