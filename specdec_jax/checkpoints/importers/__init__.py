"""An importer for each model family, which maps its config and its weights to ours."""
