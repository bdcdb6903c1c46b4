# Copy to .github/workflows/. It expects audit.toml and the student's folder in the repository's root, and cig-audit in
# requirements.txt. See docs/walkthrough-ci.md.
name: Robustness
on: [pull_request]
permissions:
  contents: read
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
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/cig-audit
            ~/.cache/huggingface
          key: audit-${{ hashFiles('audit.toml', 'gallery/**') }}
          restore-keys: audit-
      - run: cig-audit run audit.toml
      - name: Gate
        if: ${{ !cancelled() }}
        run: cig-audit gate runs/current --config audit.toml --junit gate.xml --markdown gate.md
      - name: Summary
        if: ${{ !cancelled() }}
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: audit
          path: |
            runs/current
            gate.xml
