"""The Born rule."""
