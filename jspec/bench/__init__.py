"""`jspec bench`: plain decoding, speculation and transformers, timed in turns on one machine."""
