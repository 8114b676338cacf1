"""Results as HTML and as plots."""
