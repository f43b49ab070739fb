"""The importers and the exporter."""
