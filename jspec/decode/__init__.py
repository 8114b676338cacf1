"""The programs that run on the device: prefill, and the burst of speculative rounds.

One rule holds between any two of them: the target has run on all of a sequence but its newest
token, the anchor. Prefill establishes that and samples nothing. Every token comes from a round.
"""
