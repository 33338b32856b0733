"""The config schema, config files, recipes, and the mapping from config values to components."""
