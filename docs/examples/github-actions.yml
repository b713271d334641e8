# For .github/workflows/. The runner has the GPU, autotune on its PATH, and the model repository.
name: autotune
on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
concurrency: autotune
jobs:
  nightly:
    runs-on: [self-hosted, linux]
    timeout-minutes: 300
    env:
      AUTOTUNE_HOME: /srv/autotune/state # outside the checkout, which each run cleans
      AUTOTUNE_WEBHOOK: ${{ secrets.AUTOTUNE_WEBHOOK }}
    steps:
      - uses: actions/checkout@v5
      - run: autotune nightly studies/*.yaml --export-to /srv/models --summary "$GITHUB_STEP_SUMMARY"
      - if: always()
        run: autotune prune
