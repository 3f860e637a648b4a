"""Computes the missing runs of a study: in Tune trials on Ray, or in this process."""
