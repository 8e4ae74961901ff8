"""Decoders: feature maps in, a set of scored boxes out."""
