"""The host's side: requests in, a step at a time. Only `runner` runs programs."""
