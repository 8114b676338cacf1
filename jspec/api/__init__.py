"""What users give and get: configuration, sampling options and results."""
