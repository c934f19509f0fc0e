"""Running one training in several presets, side by side."""
