"""Advises on shapes and on the ratio of prefill to decode, without launching anything."""
