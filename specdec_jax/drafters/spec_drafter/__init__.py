"""The paper's Spec-Drafter, which is `--kind independent`."""
