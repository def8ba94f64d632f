# The manual as a site. `mkdocs serve` shows it, and `mkdocs build --strict` writes it to site/.
site_name: pytest-benchflow
site_description: Run AI-agent benchmark tasks as pytest tests, with scores that can be trusted.

# Adds README.md as index.md, CONTRIBUTING.md as contributing.md, and the examples that pages link to.
hooks: [mkdocs_hook.py]
watch: [README.md, CONTRIBUTING.md]
not_in_nav: /repository/

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  not_found: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Else each page would load fonts from Google.
  features: [content.code.copy, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins: [search]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Switching from Harbor or BenchFlow:
      - migrating.md
      - run-files.md
      - leaderboards.md
  - Running evals:
      - pytest.md
      - datasets.md
      - jobs.md
      - reuse.md
      - continuing.md
      - Agents and models:
          - agents.md
          - reference-agents.md
          - own-agents.md
          - models.md
          - endpoints.md
          - bad-days.md
      - Sandboxes:
          - docker.md
          - local-sandbox.md
          - cloud.md
      - Reading the results:
          - results.md
          - failures.md
          - viewer.md
          - review.md
          - review-rubrics.md
  - Running in CI or an editor:
      - ci.md
      - comparing.md
      - stopping-early.md
      - replay.md
      - ide.md
  - Writing tasks:
      - authoring.md
      - tasks.md
      - scenes.md
      - Grading:
          - grading.md
          - hardening.md
          - experiments.md
          - rewards.md
      - Testing a verifier:
          - audit.md
          - mutants.md
          - stored-solutions.md
          - verifier-cache.md
      - Tasks from elsewhere:
          - skills.md
          - traces.md
          - adapters.md
          - hosted.md
  - Training a model:
      - training.md
      - trainers.md
  - Programming:
      - python.md
      - backends.md
  - Reference:
      - options.md
      - api.md
      - formats.md
      - performance.md
      - limits.md
  - Contributing:
      - contributing.md
      - architecture.md
