"""Users' files of prompts, read in one way for batch jobs and for training."""
