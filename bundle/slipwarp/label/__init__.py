"""Serves a bundle in MONAI Label. `task` and `datastore` need MONAI Label's own environment."""
