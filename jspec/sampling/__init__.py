"""From logits to tokens, on the device: each request's options, and the verdict on its drafts."""
