"""The program that runs on the device: a burst of rounds, the first of which may also prefill.

One rule holds between any two rounds, once a sequence has its first token: the target has run on
all of it but its newest token, the anchor.
"""
