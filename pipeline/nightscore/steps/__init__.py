"""The steps of the daily flow: plain functions with typed results, shared by all front ends."""
