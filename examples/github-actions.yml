# Copy to .github/workflows/. It expects audit.toml in the repository's root, with any student's folder, and cig-audit
# in requirements.txt. See docs/walkthrough-ci.md.
name: Robustness
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
  actions: read # to fetch main's run
jobs:
  audit:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt
      - name: Keep model weights and gallery embeddings
        uses: actions/cache@v5
        with:
          path: |
            ~/.cache/cig-audit
            ~/.cache/huggingface
          key: audit-${{ hashFiles('audit.toml', 'gallery/**') }}
          restore-keys: audit-
      - name: Fetch main's run
        id: baseline
        if: github.event_name == 'pull_request'
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        # A fork's branch may be called main too, so the artifact must come from this repository.
        run: |
          run=$(gh api "repos/$GH_REPO/actions/artifacts?name=baseline&per_page=100" --jq '
            .artifacts
            | map(select(.expired | not))
            | map(select(.workflow_run | .head_branch == "main" and .head_repository_id == .repository_id))
            | max_by(.created_at).workflow_run.id // empty')
          if [ -n "$run" ]; then
            gh run download "$run" --name baseline --dir "$RUNNER_TEMP/main"
            echo "folder=$RUNNER_TEMP/main" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::There is no run of main to compare with, so only the thresholds are judged."
          fi
      - run: cig-audit run audit.toml
      - name: Gate
        if: ${{ !cancelled() }}
        env:
          BASELINE: ${{ steps.baseline.outputs.folder }}
        run: >-
          cig-audit gate runs/current --config audit.toml ${BASELINE:+--baseline "$BASELINE"}
          --junit gate.xml --markdown gate.md
      - name: Summary
        if: ${{ !cancelled() }}
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep main's run, if it passed
        if: github.event_name == 'push'
        uses: actions/upload-artifact@v7
        with:
          name: baseline
          path: runs/current/run.sqlite
          if-no-files-found: error
          overwrite: true
      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: audit
          overwrite: true
          path: |
            runs/current
            !runs/current/local.toml
            gate.xml
