"""OpenAI's requests and responses, for the server and for batch files."""
