"""Settings from DeepSpeed's config files."""
