"""Draws the text-guided bound against RetrievalGuard's, as the supplement of the text-guided radius paper does."""

import cig_audit

# The demo model runs offline. For published CLIP on ordinary photos: settings = "examples/photos-supplement.toml"
settings = {"model": "demo", "subset": 24, "k": 5, "n": 1000, "attack_queries": 6, "attack_linf": []}

run = cig_audit.run(settings)
for name in ("certified", "abstention-by-margin"):
    figure = cig_audit.figure(run, name, method=["text-margin", "retrievalguard"])
    figure.savefig(f"{name}.pdf")
    print(f"Wrote {name}.pdf")
