"""`jspec serve`: an OpenAI-compatible server."""
