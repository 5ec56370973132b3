"""What users hold: `load`, `random`, `Model` and `Vae`."""
