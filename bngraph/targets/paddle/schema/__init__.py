"""Describes a Paddle operator: its entry in `backward.yaml`, and how that fits a rule."""
