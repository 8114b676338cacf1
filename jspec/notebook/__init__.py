"""How jspec looks and behaves in a notebook. Nothing here needs IPython until it is shown."""
