"""What exists only so that scripts written for vLLM run."""
